// @link: -ljansson -lm
// @package: libjansson-dev
#include <jansson.h>

#include "kernel.h"

static json_t *catalog;
static char *document;
static buffer printed;

static void make_catalog(void) {
    json_object_seed(1);
    catalog = json_array();
    for (int id = 0; id < 300 * scale; id++) {
        json_t *tags = json_array();
        for (int count = next_random() % 6; count--;) json_array_append_new(tags, json_string(sample_word()));
        json_t *item = json_pack("{s:i, s:s, s:o}", "id", id, "kind", sample_word(), "tags", tags);
        json_object_set_new(item, sample_word(), json_pack("{s:i, s:b}", "price", next_random() % 9999, "sold", id % 3));
        json_array_append_new(catalog, item);
    }
    document = json_dumps(catalog, JSON_INDENT(2));
    printed = new_buffer(strlen(document));
}

KERNEL(parse, make_catalog) {
    json_t *parsed = json_loads(document, 0, NULL);
    CHECK(parsed);
    uint64_t result = json_array_size(parsed) + json_equal(parsed, catalog);
    json_decref(parsed);
    return result;
}

KERNEL(print, make_catalog) {
    return produced(printed.bytes, json_dumpb(catalog, (char *)printed.bytes, printed.size, JSON_COMPACT | JSON_SORT_KEYS));
}
