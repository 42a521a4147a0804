/* Decodes its second argument in the way that its first names, believing all that it is told. Then it goes on with a
   decoder that it had made before. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <webp/decode.h>

static void invert(uint8_t *rows, int row_size, int count, int stride) {
  for (long y = 0; y < count; y++)
    for (int x = 0; x < row_size; x++) rows[y * stride + x] ^= 255;
}

enum { SIZE = 80 };

/* Its header agrees with each lie about a size that the liar backs up with too few pixels. */
static const char *file_for(const char *lie) {
  int width = strcmp(lie, "wide") ? 2 : 3, height = strcmp(lie, "tall") && strcmp(lie, "greater size") ? 2 : 3;
  long sizes = width - 1 | (long)((strcmp(lie, "great height") ? height : 1 << 24) - 1) << 24;
  char *file = memcpy(calloc(1, SIZE), "RIFF....WEBPVP8X", 16);
  memcpy(file + 24, &sizes, 6);
  return strcpy(file + 30, lie) - 30;
}

static int in_pieces(WebPIDecoder *decoder, const char *data) {
  int status = WebPIAppend(decoder, data, SIZE), last, width, stride;
  uint8_t *rows = WebPIDecGetRGB(decoder, &last, &width, NULL, &stride);
  if (rows) invert(rows, 4 * width, last, stride);
  WebPIDelete(decoder);
  return status == VP8_STATUS_OK && rows;
}

static int decode(const char *way, const char *data) {
  size_t size = SIZE;
  int width, height, stride, uv_stride;
  uint8_t *pixels = NULL, *u, *v;
  if (!strcmp(way, "rgba")) {
    if ((pixels = WebPDecodeRGBA(data, size, &width, &height))) invert(pixels, 4 * width, height, 4 * width);
  } else if (!strcmp(way, "info")) {
    if (WebPGetInfo(data, size, &width, &height) && (pixels = WebPDecodeRGBA(data, size, NULL, NULL)))
      invert(pixels, 4 * width, height, 4 * width);
  } else if (!strcmp(way, "features")) {
    WebPBitstreamFeatures features;
    if (WebPGetFeatures(data, size, &features) == VP8_STATUS_OK && (pixels = WebPDecodeRGBA(data, size, NULL, NULL)))
      invert(pixels, 4 * features.width, features.height, 4 * features.width);
  } else if (!strcmp(way, "yuv")) {
    if ((pixels = WebPDecodeYUV(data, size, &width, &height, &u, &v, &stride, &uv_stride)))
      invert(pixels, width, height, stride), invert(v, (width + 1) / 2, (height + 1) / 2, uv_stride);
  } else if (!strcmp(way, "into")) {
    if ((pixels = WebPDecodeRGBAInto(data, size, malloc(16), 16, 8))) invert(pixels, 8, 2, 8);
  } else if (!strcmp(way, "pieces")) {
    return in_pieces(WebPINewRGB(MODE_RGBA, malloc(16), 16, 8), data);
  } else {
    WebPDecoderConfig config;
    WebPInitDecoderConfig(&config);
    WebPDecBuffer *output = &config.output;
    output->colorspace = MODE_RGBA;
    if (!strcmp(way, "again")) return WebPDecode(data, size, &config) == VP8_STATUS_OK && WebPIDecode(NULL, 0, &config);
    if (strcmp(way, "internal")) output->is_external_memory = 1, output->u.RGBA = (WebPRGBABuffer){malloc(16), 8, 16};
    if (!strcmp(way, "upwards")) output->u.RGBA.rgba += 8, output->u.RGBA.stride = -8, output->height = 2;
    int status = WebPDecode(data, size, &config);
    if (status == VP8_STATUS_OK) invert(output->u.RGBA.rgba, 4 * output->width, output->height, output->u.RGBA.stride);
    WebPFreeDecBuffer(output);
    if (status != VP8_STATUS_OK && status != VP8_STATUS_BITSTREAM_ERROR) abort();
    return status == VP8_STATUS_OK;
  }
  WebPFree(pixels);
  return pixels != NULL;
}

int main(int count, char **arguments) {
  WebPIDecoder *other = WebPINewRGB(MODE_RGBA, malloc(16), 16, 8);
  puts(decode(arguments[1], file_for(arguments[2])) ? "fine" : "failed");
  puts(in_pieces(other, file_for("nothing")) ? "fine" : "failed");
}
