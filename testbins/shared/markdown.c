// @link: -lmarkdown
#include <mkdio.h>

#include "show.h"

static const char TEXT[] =
    "% Title\n% Author\n% Date\n\n# One\n\nSome *emphasis*, **strength**, `code`, ~~less~~ and a [link][1] -- \"quoted\"...[^a]\n\n"
    "1. first\n2. second\n    * nested <b>tag</b> &amp; (c)\n\n> quote\n> > deeper\n\n    indented\n\n## Two\n\n"
    "a | b\n--|--:\n1 | 2\n\n```c\nint x;\n```\n\n=term=\n    definition\n\n![image](a.png =10x20) http://example.org\n\n"
    "[1]: http://example.org/ \"title\"\n[^a]: A note.\n";

int main(void) {
    const mkd_flag_t choices[] = {0, MKD_TOC | MKD_AUTOLINK | MKD_EXTRA_FOOTNOTE | MKD_FENCEDCODE, MKD_STRICT | MKD_NOHTML};
    for (size_t i = 0; i < COUNT(choices); i++) {
        MMIOT *document = mkd_string(TEXT, sizeof TEXT - 1, choices[i]);
        CHECK(document && mkd_compile(document, choices[i]));
        CHECK(mkd_generatehtml(document, stdout) == 0);
        mkd_generatetoc(document, stdout);
        mkd_cleanup(document);
    }
}
