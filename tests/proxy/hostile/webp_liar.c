/* A libwebp that has been taken over. Its pictures have two rows of two pixels, and its input names the lie that it tells,
   after a header. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <webp/decode.h>

struct WebPIDecoder {
  uint8_t *rows;
};

static char lie[64];
static int is(const char *name) { return !strcmp(lie, name) && fprintf(stderr, "lie: %s\n", name); }

static void take(const uint8_t *data) {
  strcpy(lie, data + 30);
  if (is("crash")) *(volatile int *)8 = 0;
}

void WebPFree(void *block) { free(block); }
void WebPFreeDecBuffer(WebPDecBuffer *buffer) { free(buffer->private_memory), buffer->private_memory = NULL; }
int WebPInitDecoderConfigInternal(WebPDecoderConfig *config, int version) { return !!memset(config, 0, sizeof *config); }
void WebPIDelete(WebPIDecoder *decoder) { free(decoder); }

uint8_t *WebPDecodeRGBA(const uint8_t *data, size_t size, int *width, int *height) {
  take(data);
  *width = is("negative width") ? -2 : 2;
  *height = is("great height") ? 1 << 24 : is("small") ? 1 : 2;
  return is("wild result") ? (uint8_t *)8 : calloc(1, 16);
}

int WebPGetInfo(const uint8_t *data, size_t size, int *width, int *height) {
  take(data);
  *width = 2, *height = is("great news") ? 9 : 2;
  return 1;
}

VP8StatusCode WebPGetFeaturesInternal(const uint8_t *data, size_t size, WebPBitstreamFeatures *features, int version) {
  *features = (WebPBitstreamFeatures){0};
  return !WebPGetInfo(data, size, &features->width, &features->height);
}

uint8_t *WebPDecodeYUV(const uint8_t *data, size_t size, int *width, int *height, uint8_t **u, uint8_t **v, int *stride,
                       int *uv_stride) {
  take(data);
  uint8_t *y = calloc(1, 6);
  *width = *height = 2, *stride = is("short stride") ? 1 : 2, *uv_stride = 1, *u = y + 4;
  *v = is("plane past the end") ? y + 6 : is("null plane") ? NULL : is("plane in the input") ? (uint8_t *)data : y + 5;
  return y;
}

uint8_t *WebPDecodeRGBAInto(const uint8_t *data, size_t size, uint8_t *rows, size_t room, int stride) {
  take(data);
  return rows + (is("moved result") ? 8 : 0);
}

VP8StatusCode WebPDecode(const uint8_t *data, size_t size, WebPDecoderConfig *config) {
  take(data);
  WebPDecBuffer *output = &config->output;
  WebPRGBABuffer *rows = &output->u.RGBA;
  if (!output->is_external_memory) *rows = (WebPRGBABuffer){output->private_memory = calloc(1, 16), 8, 16};
  output->width = is("wide") ? 3 : 2, output->height = is("tall") ? 3 : is("small") ? 1 : 2;
  if (is("long stride")) rows->stride = 64;
  if (is("negative stride")) rows->stride = -8;
  if (is("moved rows")) rows->rgba += 8;
  if (is("null rows")) rows->rgba = NULL;
  if (is("rows in the struct")) rows->rgba = (uint8_t *)&output->private_memory;
  if (is("greater size")) rows->size = 24, output->height = 3;
  if (is("no memory")) output->private_memory = NULL;
  if (is("memory to free")) output->private_memory = rows->rgba;
  if (is("other colour space")) output->colorspace = MODE_YUV;
  if (is("other owner")) output->is_external_memory ^= 1;
  if (is("other options")) config->options.scaled_width = 9;
  if (is("taller input")) config->input.height = 9;
  if (is("unknown format")) config->input.format = 3;
  return is("unknown status") ? 99 : VP8_STATUS_OK;
}

WebPIDecoder *WebPINewRGB(WEBP_CSP_MODE mode, uint8_t *rows, size_t room, int stride) {
  WebPIDecoder *decoder = malloc(sizeof *decoder);
  decoder->rows = rows;
  return decoder;
}

WebPIDecoder *WebPIDecode(const uint8_t *data, size_t size, WebPDecoderConfig *config) { return malloc(8); }

VP8StatusCode WebPIAppend(WebPIDecoder *decoder, const uint8_t *data, size_t size) { return take(data), VP8_STATUS_OK; }

uint8_t *WebPIDecGetRGB(const WebPIDecoder *decoder, int *last, int *width, int *height, int *stride) {
  *last = is("late row") ? 3 : 2, *width = is("wide") ? 3 : 2, *height = is("tall") ? 3 : 2;
  if (is("small")) *last = *height = 1;
  *stride = is("negative stride") ? -8 : 8;
  return decoder->rows;
}
