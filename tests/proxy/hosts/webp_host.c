/* Decodes the file that it is given in each way that dwebp does not, and prints a hash of each picture. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <webp/decode.h>
#include <webp/demux.h>

static uint8_t data[1 << 20];
static size_t size;
static int width, height;
static const int PIXEL_SIZES[] = {3, 4, 3, 4, 4, 2, 2, 4, 4, 4, 2, 1, 1};

static void show(const char *name, const uint8_t *rows, int row_size, int count, int stride) {
  unsigned hash = 0;
  for (int y = 0; rows && y < count; y++)
    for (int x = 0; x < row_size; x++) hash = hash * 31 + rows[(long)y * stride + x];
  printf("%s: %d, %d rows of %d, %d apart, %x\n", name, rows != NULL, count, row_size, stride, hash);
}

static uint8_t *filled(size_t count) { return memset(WebPMalloc(count), 7, count); }

static void at_once(size_t size) {
  uint8_t *(*const allocating[])(const uint8_t *, size_t, int *, int *) = {WebPDecodeRGB, WebPDecodeRGBA, WebPDecodeBGR,
                                                                           WebPDecodeBGRA, WebPDecodeARGB};
  uint8_t *(*const into[])(const uint8_t *, size_t, uint8_t *, size_t, int) = {
      WebPDecodeRGBInto, WebPDecodeRGBAInto, WebPDecodeBGRInto, WebPDecodeBGRAInto, WebPDecodeARGBInto};
  int w = 0, h = 0, stride = 4 * width + 5, room = stride * height;
  for (int mode = 0; mode < 5; mode++) {
    uint8_t *pixels = allocating[mode](data, size, mode & 1 ? NULL : &w, mode & 2 ? NULL : &h);
    show("allocated", pixels, w * PIXEL_SIZES[mode], h, w * PIXEL_SIZES[mode]);
    WebPFree(pixels);
    pixels = filled(room);
    printf("%d %d ", into[mode](data, size, pixels, 10, stride) == NULL, into[mode](data, size, pixels, room, stride) == pixels);
    show("into", pixels, room, 1, 0);
    WebPFree(pixels);
  }
  uint8_t *u, *v, *y;
  int y_stride, uv_stride;
  if ((y = WebPDecodeYUV(data, size, NULL, NULL, &u, &v, &y_stride, &uv_stride))) {
    printf("%td %td ", u - y, v - y);
    show("v", v, (width + 1) / 2, (height + 1) / 2, uv_stride);
    WebPFree(y);
  }
  y = filled(3 * room), u = y + room, v = u + room;
  printf("%d ", WebPDecodeYUVInto(data, size, y, room, stride, u, room, stride, v, room, stride) == y);
  show("planes", y, 3 * room, 1, 0);
  WebPFree(y);
}

static void show_progress(WebPIDecoder *decoder, int mode, const uint8_t *own) {
  int last = 0, w = 0, stride = 0, uv_stride = 0, a_stride = 0;
  uint8_t *u, *v, *a, *pixels;
  if (mode < MODE_YUV) {
    pixels = WebPIDecGetRGB(decoder, &last, &w, NULL, &stride);
  } else if ((pixels = WebPIDecGetYUVA(decoder, &last, &u, &v, &a, &w, NULL, &stride, &uv_stride, &a_stride))) {
    show("u", u, w / 2, last / 2, uv_stride);
    show("v", v, w / 2, last / 2, uv_stride);
    show("a", a, w, last, a_stride);
  }
  printf("%d ", own && pixels == own);
  show("so far", pixels, w * PIXEL_SIZES[mode], last, stride);
}

static void *delete(void *decoder) { return WebPIDelete(decoder), NULL; }

static void in_pieces(WebPIDecoder *decoder, int mode, uint8_t *const *own) {
  show_progress(decoder, mode, NULL);
  for (size_t at = 0, step = size / 3 + 1; at < size; at += step) {
    size_t count = size - at < step ? size - at : step;
    printf("status %d\n", mode & 1 ? WebPIUpdate(decoder, data, at + count) : WebPIAppend(decoder, data + at, count));
    show_progress(decoder, mode, own ? *own : NULL);
  }
  pthread_t thread;
  pthread_create(&thread, NULL, delete, decoder);
  pthread_join(thread, NULL);
}

static void configured(int mode, int external, int flip, size_t whole_size) {
  WebPDecoderConfig config;
  WebPInitDecoderConfig(&config);
  WebPDecBuffer *output = &config.output;
  int stride = 4 * width + 3, room = stride * height;
  uint8_t *own = filled(4 * room);
  output->colorspace = mode, output->is_external_memory = external, config.options.flip = flip;
  if (external && mode < MODE_YUV) output->u.RGBA = (WebPRGBABuffer){own, stride, room};
  if (external && mode >= MODE_YUV)
    output->u.YUVA = (WebPYUVABuffer){own, own + room, own + 2 * room, mode == MODE_YUVA ? own + 3 * room : NULL,
                                      stride, stride, stride, stride, room, room, room, room};
  int status = VP8_STATUS_OK;
  if (whole_size)
    status = WebPDecode(data, whole_size, &config);
  else
    in_pieces(WebPIDecode(data, size, &config), mode, &output->u.RGBA.rgba);
  printf("mode %d, status %d, alpha %d, %d ", mode, status, config.input.has_alpha, output->private_memory != NULL);
  if (status == VP8_STATUS_OK)
    show("output", output->u.RGBA.rgba, output->width * PIXEL_SIZES[mode], output->height,
         mode < MODE_YUV ? output->u.RGBA.stride : output->u.YUVA.y_stride);
  show("own", own, 4 * room, 1, 0);
  WebPFree(own);
  WebPFreeDecBuffer(output);
  WebPFreeDecBuffer(output);
}

int main(int count, char **arguments) {
  size = fread(data, 1, sizeof data, fopen(arguments[1], "rb"));
  printf("%d %d\n", WebPGetInfo(data, 5, NULL, NULL), WebPGetInfo(data, size, &width, &height));
  at_once(size);
  at_once(size / 2);
  for (int mode = 0; mode < MODE_LAST; mode++)
    for (int external = 0; external < 3; external++)
      for (int part = 0; part < 3; part++) configured(mode, external, 0, size * part / 2), configured(mode, external, 1, size * part / 2);

  int room = 4 * width * height;
  uint8_t *own = filled(4 * room);
  WebPDecBuffer buffer;
  WebPInitDecBuffer(&buffer);
  buffer.colorspace = MODE_BGRA;
  in_pieces(WebPINewDecoder(&buffer), MODE_BGRA, &buffer.u.RGBA.rgba);
  WebPFreeDecBuffer(&buffer);
  in_pieces(WebPINewDecoder(NULL), MODE_RGB, NULL);
  in_pieces(WebPINewRGB(MODE_RGB_565, NULL, 0, 0), MODE_RGB_565, NULL);
  in_pieces(WebPINewRGB(MODE_RGBA, own, room, 4 * width), MODE_RGBA, &own);
  in_pieces(WebPINewYUVA(NULL, 0, 0, NULL, 0, 0, NULL, 0, 0, NULL, 0, 0), MODE_YUVA, NULL);
  in_pieces(WebPINewYUV(own, room, width, own + room, room, width, own + 2 * room, room, width), MODE_YUV, &own);
  show("own", own, 4 * room, 1, 0);
  WebPFree(own);

  /* libwebpdemux is native, and calls the proxy. */
  WebPAnimDecoder *frames = WebPAnimDecoderNew(&(WebPData){data, size}, NULL);
  int time;
  while (WebPAnimDecoderGetNext(frames, &own, &time)) show("frame", own, room, 1, 0);
  WebPAnimDecoderDelete(frames);
}
