"""Decodes a PNG with libpng in one domain and zlib in another, and writes its RGBA pixels.

    python png_two_domains.py in.png > out.rgba

libpng calls zlib directly, with no Python in between but the wrapper that counts the crossings.
"""

import sys
from collections import Counter
from pathlib import Path

import sfi

ZLIB_FUNCTIONS = """adler32 crc32 deflate deflateEnd deflateInit2_ deflateReset inflate inflateEnd
inflateInit2_ inflateReset inflateReset2 inflateValidate""".split()  # noqa: SIM905
MOST_PIXELS = 1 << 26


def decode(data: bytes, crossings: Counter[str | None]) -> bytes:
    zlib = sfi.load("-lz", header="zlib.h")
    imports = {name: getattr(zlib, name) for name in ZLIB_FUNCTIONS}
    png = sfi.load("-lpng -lm", header="png.h", imports=imports)
    png.sfi.domain.wrap(lambda call: crossings.update([call.name]), imports=True)

    image = png.png_image(version=png.PNG_IMAGE_VERSION)
    if png.png_image_begin_read_from_memory(image, data, len(data)):
        if (count := image.width * image.height) > MOST_PIXELS:
            raise ValueError("the image is too large")
        image.format, pixels = png.PNG_FORMAT_RGBA, png.sfi.buffer(4 * count)
        if png.png_image_finish_read(image, None, pixels, 0, None):
            return bytes(pixels)
    raise ValueError(ascii(image.message.read_string().decode("latin-1")))


def main(path: str) -> int:
    crossings: Counter[str | None] = Counter()
    try:
        sys.stdout.buffer.write(decode(Path(path).read_bytes(), crossings))
    except (OSError, ValueError, sfi.Error) as error:
        print(f"{path}: {error}", file=sys.stderr)
        return 1
    for name, count in crossings.most_common():
        print(f"{count:7} {name}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else "usage: png_two_domains.py FILE")
