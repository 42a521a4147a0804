// pdf FILE: prints a document's text, and writes the pixels of each page to the working folder.
#include <poppler-document.h>
#include <poppler-font.h>
#include <poppler-page-renderer.h>
#include <poppler-page.h>

#include <cstdio>
#include <fstream>
#include <memory>

static std::string utf8(const poppler::ustring &text) {
    poppler::byte_array bytes = text.to_utf8();
    return {bytes.begin(), bytes.end()};
}

int main(int, char **words) {
    std::unique_ptr<poppler::document> document(poppler::document::load_from_file(words[1]));
    if (!document) return 1;
    printf("%s %ld\n", utf8(document->get_title()).c_str(), (long)document->get_creation_date());
    for (const poppler::font_info &font : document->fonts())
        printf("%s %s\n", font.name().c_str(), font.file().c_str());
    poppler::page_renderer renderer;
    renderer.set_render_hints(renderer.antialiasing | renderer.text_antialiasing | renderer.text_hinting);
    for (int number = 0; number < document->pages(); number++) {
        std::unique_ptr<poppler::page> page(document->create_page(number));
        puts(utf8(page->text()).c_str());
        for (const poppler::text_box &word : page->text_list())
            printf("%s %a %a\n", utf8(word.text()).c_str(), word.bbox().x(), word.bbox().width());
        poppler::image image = renderer.render_page(page.get(), 110, 110);
        std::ofstream file("page" + std::to_string(number));
        file.write(image.const_data(), image.bytes_per_row() * image.height());
    }
}
