// svg FILE...: prints where each drawing's #text lies, and writes its pixels to the working folder.
#include <stdio.h>
#include <stdlib.h>

// Their headers would take some twenty more packages.
typedef struct { double x, y, width, height; } RsvgRectangle;
typedef struct { unsigned domain; int code; char *message; } GError;
void *rsvg_handle_new_from_file(const char *, GError **);
int rsvg_handle_render_document(void *, void *cairo, const RsvgRectangle *, GError **);
int rsvg_handle_get_geometry_for_element(void *, const char *, RsvgRectangle *ink, RsvgRectangle *logical, GError **);
void *cairo_image_surface_create_for_data(void *, int format, int width, int height, int stride);
void *cairo_create(void *surface);
void cairo_surface_flush(void *surface);

enum { CAIRO_FORMAT_ARGB32, SIDE = 400 };

int main(int count, char **words) {
    for (int number = 1; number < count; number++) {
        GError *error = NULL;
        RsvgRectangle ink, logical;
        void *pixels = calloc(SIDE * SIDE, 4), *drawing = rsvg_handle_new_from_file(words[number], &error);
        void *surface = cairo_image_surface_create_for_data(pixels, CAIRO_FORMAT_ARGB32, SIDE, SIDE, SIDE * 4);
        if (!drawing || !rsvg_handle_get_geometry_for_element(drawing, "#text", &ink, &logical, &error) ||
            !rsvg_handle_render_document(drawing, cairo_create(surface), &(RsvgRectangle){0, 0, SIDE, SIDE}, &error))
            return fprintf(stderr, "%s\n", error->message), 1;
        cairo_surface_flush(surface);
        printf("%.17g %.17g\n", ink.width, ink.height);
        char name[20];
        sprintf(name, "drawing%d", number);
        FILE *file = fopen(name, "w");
        if (!file || !fwrite(pixels, SIDE * SIDE * 4, 1, file) || fclose(file)) return 1;
    }
}
