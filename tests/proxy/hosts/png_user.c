// Uses each of libpng's ways to read and write, and prints sums of what it gets. Every row has a block of just its size.
#include <malloc.h>
#include <png.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 13, HEIGHT = 11 };

typedef struct {
    unsigned char *bytes;
    size_t size, at;
} Memory;

typedef struct {
    int colour, depth, interlace, has_trns, width, height;
} Format;

static unsigned sum(unsigned hash, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) hash = (hash ^ ((const unsigned char *)bytes)[i]) * 16777619;
    return hash;
}

static unsigned next_random(void) {
    static unsigned state = 1;
    return (state = state * 1103515245 + 12345) >> 16;
}

static void put(png_structp png, png_bytep bytes, size_t size) {
    Memory *file = png_get_io_ptr(png);
    file->bytes = realloc(file->bytes, file->size + size);
    memcpy(file->bytes + file->size, bytes, size);
    file->size += size;
}

static void get(png_structp png, png_bytep bytes, size_t size) {
    Memory *file = png_get_io_ptr(png);
    if (size > file->size - file->at) png_error(png, "the file is cut short");
    memcpy(bytes, file->bytes + file->at, size);
    file->at += size;
}

static void flush(png_structp png) { printf("flushed at %zu\n", ((Memory *)png_get_io_ptr(png))->size); }
static void warn(png_structp png, const char *text) { printf("warning: %s\n", text); }
static void jump_silently(png_structp png, const char *text) { png_longjmp(png, 1); }

static png_bytepp new_rows(int count, size_t size, int is_random) {
    png_bytepp rows = malloc(count * sizeof *rows);
    for (int y = 0; y < count; y++) {
        rows[y] = malloc(size);
        for (size_t x = 0; x < size; x++) rows[y][x] = is_random ? next_random() : 0x5a;
    }
    return rows;
}

static unsigned sum_and_free(png_bytepp rows, int count, size_t size) {
    unsigned hash = 0;
    for (int y = 0; y < count; y++) hash = sum(hash, rows[y], size), free(rows[y]);
    free(rows);
    return hash;
}

static void set_chunks(png_structp png, png_infop info, Format format) {
    png_color palette[256];
    png_uint_16 counts[256];
    png_build_grayscale_palette(8, palette);
    for (int i = 0; i < 256; i++) palette[i].red = counts[i] = i * 7;
    if (format.colour == PNG_COLOR_TYPE_PALETTE) {
        png_set_PLTE(png, info, palette, 1 << format.depth);
        png_set_hIST(png, info, counts);
    }
    if (format.has_trns) png_set_tRNS(png, info, (png_byte[]){9, 200}, 2, &(png_color_16){.gray = 1, .red = 1});
    png_text texts[2];
    memset(texts, 0xee, sizeof texts);
    texts[0].compression = PNG_TEXT_COMPRESSION_zTXt, texts[0].key = "Title", texts[0].text = "noise";
    texts[1] = (png_text){PNG_ITXT_COMPRESSION_NONE, "Comment", NULL, .lang = "de", .lang_key = "Kommentar"};
    png_set_text(png, info, texts, 2);
}

enum { BY_IMAGE, BY_ROW, BY_PASS, BY_PNG };

// `is_wide` gives a byte to each small sample, and a filler to each pixel that can have one.
static Memory written(Format format, int way, int is_wide) {
    Memory file = {0};
    png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, NULL, warn);
    png_infop info = png_create_info_struct(png);
    png_set_write_fn(png, &file, put, flush);
    int width = format.width ?: WIDTH, height = format.height ?: HEIGHT;
    png_set_IHDR(png, info, width, height, format.depth, format.colour, format.interlace, 0, 0);
    set_chunks(png, info, format);
    int fills = is_wide && format.depth >= 8 && (format.colour == 0 || format.colour == 2);
    int bits = (is_wide && format.depth < 8 ? 8 : format.depth) * (png_get_channels(png, info) + fills);
    png_bytepp rows = new_rows(height, (width * bits + 7) / 8, 1);
    if (way == BY_PNG) {
        png_set_rows(png, info, rows);
        rows[0][0] = 1;
        printf("its own rows: %d\n", png_get_rows(png, info) == rows);
        png_write_png(png, info, is_wide * PNG_TRANSFORM_PACKING | fills * PNG_TRANSFORM_STRIP_FILLER_AFTER, NULL);
    } else {
        png_write_info(png, info);
        if (is_wide) png_set_packing(png);
        if (fills) png_set_filler(png, 0, PNG_FILLER_BEFORE);
        if (way == BY_IMAGE) png_write_image(png, rows);
        for (int pass = way == BY_ROW ? png_set_interlace_handling(png) : 0; pass > 0; pass--) {
            for (int y = 0; y < height; y++) png_write_row(png, rows[y]);
            if (pass == 7) png_write_flush(png);
        }
        for (int pass = 0; way == BY_PASS && pass < (format.interlace ? 7 : 1); pass++) {
            int columns = format.interlace ? PNG_PASS_COLS(width, pass) : width;
            int count = !columns ? 0 : format.interlace ? PNG_PASS_ROWS(height, pass) : height;
            png_bytepp part = new_rows(count, (columns * bits + 7) / 8, 1);
            png_write_rows(png, part, count);
            sum_and_free(part, count, 0);
        }
        png_write_end(png, info);
    }
    sum_and_free(rows, height, 0);
    png_destroy_write_struct(&png, &info);
    return file;
}

static void each_format(void (*body)(Format)) {
    for (int colour = 0; colour <= 6; colour += colour == 0 || colour == 4 ? 2 : 1)
        for (int depth = colour == 0 || colour == 3 ? 1 : 8; depth <= (colour == 3 ? 8 : 16); depth *= 2)
            for (int variant = 0; variant < (colour & 4 ? 2 : 4); variant++) {
                printf("colour %d, depth %d, variant %d\n", colour, depth, variant);
                body((Format){colour, depth, variant & 1, variant >> 1});
            }
}

static void write_each_way(Format format) {
    for (int way = BY_IMAGE; way <= BY_PNG; way++)
        for (int is_wide = 0; is_wide < 2; is_wide++) {
            format.width = 1 + next_random() % 12, format.height = 1 + next_random() % 12;
            Memory file = written(format, way, is_wide);
            printf("%x\n", sum(0, file.bytes, file.size));
            free(file.bytes);
        }
}

static void invert(png_structp png, png_row_infop row, png_bytep bytes) {
    for (size_t i = 0; i < row->rowbytes; i++) bytes[i] ^= *(int *)png_get_user_transform_ptr(png);
}

static void transform(png_structp png, unsigned chosen) {
    void (*plain[])(png_structrp) = {
        png_set_expand,   png_set_palette_to_rgb, png_set_expand_gray_1_2_4_to_8, png_set_expand_16,  png_set_strip_16,
        png_set_scale_16, png_set_packing,        png_set_strip_alpha,            png_set_gray_to_rgb};
    static int mask = 0x55;
    for (int i = 0; i < 9; i++)
        if (chosen >> i & 1) plain[i](png);
    if (chosen >> 9 & 1 && !(chosen >> 8 & 1)) png_set_rgb_to_gray(png, 1, -1, -1);
    if (chosen >> 10 & 1) png_set_filler(png, 7, PNG_FILLER_AFTER);
    if (chosen >> 11 & 1) png_set_add_alpha(png, 7, PNG_FILLER_BEFORE);
    if (chosen >> 12 & 1) png_set_background(png, &(png_color_16){0}, PNG_BACKGROUND_GAMMA_SCREEN, 0, 1);
    if (chosen >> 13 & 1) png_set_read_user_transform_fn(png, invert), png_set_user_transform_info(png, &mask, 0, 0);
}

typedef struct {
    png_structp png;
    png_infop info;
    Memory file;
    png_bytepp rows;
    size_t row_size;
    unsigned transforms;
} Reader;

static Reader *new_reader(Memory file, png_error_ptr on_error) {
    Reader *it = calloc(1, sizeof *it);
    it->png = png_create_read_struct(PNG_LIBPNG_VER_STRING, it, on_error, warn);
    it->info = png_create_info_struct(it->png);
    it->file = file;
    png_set_read_fn(it->png, &it->file, get);
    return it;
}

static void end_reader(Reader *it) {
    if (it->rows) printf("%x\n", sum_and_free(it->rows, png_get_image_height(it->png, it->info), it->row_size));
    png_destroy_read_struct(&it->png, &it->info, NULL);
    free(it);
}

static void start_rows(png_structp png, png_infop info) {
    Reader *it = png_get_error_ptr(png);
    transform(png, it->transforms);
    png_set_interlace_handling(png);
    png_read_update_info(png, info);
    printf("%d %d %d ", png_get_bit_depth(png, info), png_get_color_type(png, info), png_get_channels(png, info));
    it->rows = new_rows(png_get_image_height(png, info), it->row_size = png_get_rowbytes(png, info), 0);
}

static void take_row(png_structp png, png_bytep row, png_uint_32 y, int pass) {
    png_progressive_combine_row(png, ((Reader *)png_get_progressive_ptr(png))->rows[y], row);
}

static void take_end(png_structp png, png_infop info) { printf("the end "); }

static void read_transformed(Format format) {
    Memory file = written(format, BY_IMAGE, 0);
    for (int round = 0; round < (getenv("ROUNDS") ? atoi(getenv("ROUNDS")) : 12); round++) {
        Reader *it = new_reader(file, jump_silently);
        unsigned chosen = it->transforms = next_random() & next_random();
        volatile size_t size = 0;
        if (!setjmp(png_jmpbuf(it->png))) {
            if (round % 2) {
                png_set_progressive_read_fn(it->png, it, start_rows, take_row, take_end);
                for (size_t at = 0; at < file.size; at += 97)
                    png_process_data(it->png, it->info, file.bytes + at, file.size - at < 97 ? file.size - at : 97);
            } else {
                png_read_info(it->png, it->info);
                start_rows(it->png, it->info);
                for (int pass = 0; pass < (format.interlace ? 7 : 1); pass++) png_read_rows(it->png, NULL, it->rows, HEIGHT);
                png_read_end(it->png, NULL);
            }
            size = it->row_size;
        }
        end_reader(it);
        if (!size) continue;

        // This time it does not ask what the transforms will give.
        it = new_reader(file, NULL);
        png_read_info(it->png, it->info);
        transform(it->png, chosen);
        png_read_image(it->png, it->rows = new_rows(HEIGHT, it->row_size = size, 0));
        end_reader(it);

        it = new_reader(file, jump_silently);
        if (!setjmp(png_jmpbuf(it->png))) {
            transform(it->png, chosen & 1 << 13);
            png_read_png(it->png, it->info, next_random() & next_random() * 2 & 0xe01f, NULL);
            png_bytepp rows = png_get_rows(it->png, it->info);
            // The bits after the last pixel are not initialised.
            size = WIDTH * png_get_bit_depth(it->png, it->info) * png_get_channels(it->png, it->info) / 8;
            printf("%zu %x\n", png_get_rowbytes(it->png, it->info), sum(sum(0, rows[0], size), rows[HEIGHT - 1], size));
        }
        end_reader(it);
    }
    free(file.bytes);
}

static void print_chunks(Format format) {
    Memory file = written(format, BY_IMAGE, 0);
    Reader *it = new_reader(file, NULL);
    png_read_info(it->png, it->info);
    png_color_16 own = {.gray = 77}, *colour = &own, *background = &own;
    png_colorp palette = NULL;
    png_bytep alphas = NULL;
    png_uint_16p counts;
    png_textp texts;
    int count = -1;
    if (png_get_PLTE(it->png, it->info, &palette, &count)) printf("%x ", sum(0, palette, 256 * sizeof *palette));
    if (png_get_hIST(it->png, it->info, &counts)) printf("%x ", sum(0, counts, 2 * count));
    printf("%d ", count);
    if (png_get_tRNS(it->png, it->info, &alphas, &count, &colour) && alphas) printf("%x ", sum(0, alphas, count));
    png_get_bKGD(it->png, it->info, &background);
    printf("%d %d %x\n", colour->gray, background->gray, sum(0, png_get_signature(it->png, it->info), 8));
    for (int i = png_get_text(it->png, it->info, &texts, NULL) - 1; i >= 0; i--)
        printf("%s=%s %zu %s\n", texts[i].key, texts[i].text, texts[i].text_length, texts[i].lang ?: "-");
    end_reader(it);
    free(file.bytes);
}

static void simplified(Format format) {
    static const int formats[] = {PNG_FORMAT_GRAY, PNG_FORMAT_BGR, PNG_FORMAT_LINEAR_RGB_ALPHA, PNG_FORMAT_RGBA_COLORMAP};
    Memory file = written(format, BY_IMAGE, 0);
    for (int i = 0; i < 4; i++) {
        png_image image = {.version = PNG_IMAGE_VERSION};
        FILE *stream = fmemopen(file.bytes, file.size, "r");
        int is_open = i % 2 ? png_image_begin_read_from_stdio(&image, stream)
                            : png_image_begin_read_from_memory(&image, file.bytes, file.size);
        image.format = formats[i];
        int stride = PNG_IMAGE_ROW_STRIDE(image) + i;
        size_t size = PNG_IMAGE_BUFFER_SIZE(image, stride) - i * PNG_IMAGE_PIXEL_COMPONENT_SIZE(image.format), room = 0;
        void *pixels = memset(malloc(size), 3, size), *map = calloc(1, PNG_IMAGE_COLORMAP_SIZE(image)), *copy = NULL;
        stride *= i % 2 ? -1 : 1;
        if (is_open && png_image_finish_read(&image, NULL, pixels, stride, map)) {
            png_image_write_to_memory(&image, NULL, &room, 0, pixels, stride, map);
            png_image_write_to_memory(&image, copy = malloc(room), &room, 0, pixels, stride, map);
            png_image_write_to_file(&image, "last.png", 1, pixels, stride, map);
        }
        printf("%x %x %d %s\n", sum(0, pixels, size), sum(0, copy, room), image.warning_or_error, image.message);
        fclose(stream), free(pixels), free(map), free(copy);
    }
    for (int i = 0; i < 2; i++) {
        png_image image = {.version = PNG_IMAGE_VERSION};
        printf("%d ", png_image_begin_read_from_file(&image, i ? "last.png" : "missing.png"));
        png_image_free(&image);
        printf("%d %s\n", image.width, image.message);
    }
    free(file.bytes);
}

static jmp_buf own_buffer;
static long live_blocks;

static void jump_itself(png_structp png, const char *text) { longjmp(own_buffer, 1); }
static void *allocate(png_structp png, size_t size) { return ++*(long *)png_get_mem_ptr(png), malloc(size); }
static void release(png_structp png, void *block) { --*(long *)png_get_mem_ptr(png), free(block); }

// Gives the sum of the rows that were read before the error.
static unsigned fail(Memory file, png_error_ptr on_error, int is_stream, int height, size_t row_size) {
    png_structp png = png_create_read_struct_2(PNG_LIBPNG_VER_STRING, NULL, on_error, NULL, &live_blocks, allocate, release);
    png_infop info = png_create_info_struct(png);
    png_bytepp rows = new_rows(height, row_size, 0);
    FILE *stream = fmemopen(file.bytes, file.size, "r");
    is_stream ? png_set_read_fn(png, stream, NULL) : png_set_read_fn(png, &file, get);
    if (!setjmp(*(on_error == jump_itself ? &own_buffer : &png_jmpbuf(png)))) {
        png_read_info(png, info);
        png_read_image(png, rows);
        puts("there was no error");
    }
    png_destroy_read_struct(&png, &info, NULL);
    fclose(stream);
    return sum_and_free(rows, height, row_size);
}

static void errors(void) {
    for (int interlace = 0; interlace < 2; interlace++) {
        Memory file = written((Format){PNG_COLOR_TYPE_RGB, 8, interlace, 0, 150, 200}, BY_IMAGE, 0);
        for (int i = 0; i < 6; i++) {
            Memory part = {file.bytes, 20 + file.size * i / 6};
            printf("%x %ld\n", fail(part, i % 3 ? NULL : jump_itself, i % 2, 200, 450), live_blocks);
        }
        free(file.bytes);
    }
    Reader *it = new_reader((Memory){0}, NULL);
    printf("%p\n", png_malloc_warn(it->png, (size_t)-1 / 2));
    if (!setjmp(png_jmpbuf(it->png))) printf("%p\n", png_malloc(it->png, (size_t)-1 / 2));
    end_reader(it);
}

static long resident_pages(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    fscanf(file, "%*d %ld", &pages);
    fclose(file);
    return pages;
}

static void many_errors(void) {
    Memory file = written((Format){PNG_COLOR_TYPE_RGB, 8}, BY_IMAGE, 0);
    Reader *lasting = new_reader(file, jump_silently);
    static long pages, bytes;
    file.size -= 100;
    for (volatile int round = 0; round < 3000; round++) {
        if (round == 100) pages = resident_pages(), bytes = mallinfo2().uordblks;
        fail(file, round % 2 ? jump_itself : jump_silently, round % 3 == 0, HEIGHT, 3 * WIDTH);
        if (!setjmp(png_jmpbuf(lasting->png))) png_error(lasting->png, "again");
    }
    printf("%ld %ld\n", resident_pages() - pages, (long)mallinfo2().uordblks - bytes);
}

static void *read_a_row(void *reader) {
    static int y;
    Reader *it = reader;
    png_read_row(it->png, it->rows[y++], NULL);
    return NULL;
}

static void threads(void) {
    Memory file = written((Format){PNG_COLOR_TYPE_RGB, 8}, BY_IMAGE, 0);
    Reader *it = new_reader(file, NULL);
    png_read_info(it->png, it->info);
    start_rows(it->png, it->info);
    for (int y = 0; y < HEIGHT; y++) {
        pthread_t thread;
        pthread_create(&thread, NULL, read_a_row, it);
        pthread_join(thread, NULL);
    }
    end_reader(it);
    free(file.bytes);
}

int main(int count, char **arguments) {
    const char *job = arguments[1];
    if (!strcmp(job, "write")) each_format(write_each_way);
    if (!strcmp(job, "transforms")) each_format(read_transformed);
    if (!strcmp(job, "chunks")) each_format(print_chunks);
    if (!strcmp(job, "simplified")) each_format(simplified);
    if (!strcmp(job, "errors")) errors();
    if (!strcmp(job, "many-errors")) many_errors();
    if (!strcmp(job, "threads")) threads();
}
