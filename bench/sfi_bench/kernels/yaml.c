// @link: -lyaml
// @package: libyaml-dev
#include <yaml.h>

#include "kernel.h"

static buffer document;

static void to_parse(void) {
    document = new_buffer(48 * 1024 * scale);
    char *start = (char *)document.bytes, *end = start;
    for (int id = 0; end < start + document.size; id++) {
        end += sprintf(end, "- id: %d\n  kind: %s\n  title: \"", id, sample_word());
        for (int words = 2 + next_random() % 12; words--;) end += sprintf(end, "%s ", sample_word());
        end += sprintf(end, "\"\n  price: {unit: cent, amount: %u}\n  tags:\n", next_random() % 9999);
        for (int tags = 1 + next_random() % 4; tags--;) end += sprintf(end, "    - %s\n", sample_word());
    }
    document.size = end - start;
}

KERNEL(parse, to_parse) {
    yaml_parser_t parser;
    yaml_document_t tree;
    yaml_parser_initialize(&parser);
    yaml_parser_set_input_string(&parser, document.bytes, document.size);
    CHECK(yaml_parser_load(&parser, &tree));
    uint64_t sum = 0;
    for (yaml_node_t *node = tree.nodes.start; node < tree.nodes.top; node++)
        sum = sum * 31 + (node->type == YAML_SCALAR_NODE ? node->data.scalar.length : node->type);
    yaml_document_delete(&tree);
    yaml_parser_delete(&parser);
    return sum;
}
