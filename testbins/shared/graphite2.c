// A rule machine with computed gotos, run by a font's own programs.
// @link: -lgraphite2
// @run: --dir /usr/share/fonts/truetype/padauk:ro
#include <graphite2/Segment.h>

#include "show.h"

int main(void) {
    gr_face *face = gr_make_file_face("/usr/share/fonts/truetype/padauk/Padauk-Regular.ttf", gr_face_preloadAll);
    CHECK(face);
    SHOW(gr_face_n_glyphs(face));
    SHOW(gr_face_n_fref(face));
    gr_font *font = gr_make_font(24, face);
    const char *texts[] = {"သီဟိုဠ်မှ ဉာဏ်ကြီးရှင်သည် အာယုဝဍ္ဎနဆေးညွှန်းစာကို", "မြန်မာ office 123"};
    for (size_t i = 0; i < COUNT(texts); i++) {
        size_t count = gr_count_unicode_characters(gr_utf8, texts[i], NULL, NULL);
        gr_segment *segment = gr_make_seg(font, face, 0, NULL, gr_utf8, texts[i], count, 0);
        CHECK(segment);
        for (const gr_slot *slot = gr_seg_first_slot(segment); slot; slot = gr_slot_next_in_segment(slot))
            printf("%u from %d at %a, %a\n", gr_slot_gid(slot), gr_slot_before(slot), gr_slot_origin_X(slot), gr_slot_origin_Y(slot));
        SHOW_REAL(gr_seg_justify(segment, gr_seg_first_slot(segment), font, 900, gr_justCompleteLine, NULL, NULL));
        gr_seg_destroy(segment);
    }
    gr_font_destroy(font);
    gr_face_destroy(face);
}
