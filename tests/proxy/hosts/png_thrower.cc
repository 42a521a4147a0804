// Leaves libpng by an exception, from its error callback and from its read callback.
#include <png.h>

#include <cstdio>
#include <cstring>
#include <stdexcept>

int main() {
    for (bool has_bytes : {true, false}) {
        auto on_error = [](png_structp, const char *text) { throw std::runtime_error(text); };
        png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, on_error, nullptr);
        png_infop info = png_create_info_struct(png);
        png_set_read_fn(png, &has_bytes, [](png_structp png, png_bytep bytes, size_t size) {
            if (!*static_cast<bool *>(png_get_io_ptr(png))) throw std::runtime_error("there is nothing to read");
            std::memset(bytes, 'x', size);
        });
        try {
            png_read_info(png, info);
        } catch (const std::runtime_error &error) {
            std::puts(error.what());
        }
        png_destroy_read_struct(&png, &info, nullptr);
    }
}
