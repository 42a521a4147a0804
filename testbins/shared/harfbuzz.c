// It brings FreeType, GLib, Graphite2 and all that those need.
// @flags: -I/usr/include/harfbuzz
// @link: -lharfbuzz
// @run: --dir /usr/share/fonts/truetype:ro
#include <hb.h>

#include "show.h"

static void shape(const char *path, const char *shaper, const char *text) {
    hb_blob_t *blob = hb_blob_create_from_file_or_fail(path);
    CHECK(blob);
    hb_face_t *face = hb_face_create(blob, 0);
    hb_font_t *font = hb_font_create(face);
    hb_buffer_t *buffer = hb_buffer_create();
    hb_buffer_add_utf8(buffer, text, -1, 0, -1);
    hb_buffer_guess_segment_properties(buffer);
    CHECK(hb_shape_full(font, buffer, NULL, 0, (const char *[]){shaper, NULL}));
    static char glyphs[8192];
    CHECK(hb_buffer_serialize_glyphs(buffer, 0, -1, glyphs, sizeof glyphs, NULL, font, HB_BUFFER_SERIALIZE_FORMAT_TEXT,
                                     HB_BUFFER_SERIALIZE_FLAG_GLYPH_EXTENTS));
    SHOW_TEXT(glyphs);
    hb_buffer_destroy(buffer);
    hb_font_destroy(font);
    hb_face_destroy(face);
    hb_blob_destroy(blob);
}

int main(void) {
    const char *dejavu = "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf";
    const char *padauk = "/usr/share/fonts/truetype/padauk/Padauk-Regular.ttf";
    shape(dejavu, "ot", "AVATAR office, ẹ́ Жук");
    shape(dejavu, "ot", "السَّلَامُ عَلَيْكُمْ");
    shape(padauk, "ot", "ဉာဏ်ကြီးရှင်သည်");
    shape(padauk, "graphite2", "ဉာဏ်ကြီးရှင်သည်");
}
