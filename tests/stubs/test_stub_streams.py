"""Real libraries that stream, with no marshalling file, written as one would for ctypes."""

import bz2
import ctypes
import lzma
import random
import sqlite3
import zlib

import numpy as np
import pytest

import sfi

WORDS = [b"so", b"it", b"goes", b"and", b"on", b"\n", b"\xc3\xa9"]
DATA = b" ".join(random.Random(1).choices(WORDS, k=200_000))


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def test_zlib_through_one_small_buffer_each_way():
    z, packed = sfi.load("-lz", header="zlib.h"), b""
    stream, source, out = z.z_stream(), bytearray(1000), ctypes.create_string_buffer(300)
    assert z.deflateInit(stream, 6) == z.Z_OK
    for piece in [*pieces(DATA, len(source)), b""]:
        source[: len(piece)] = piece
        stream.next_in, stream.avail_in, stream.avail_out = source, len(piece), 0
        while stream.avail_out == 0:
            stream.next_out, stream.avail_out = out, len(out)
            z.deflate(stream, z.Z_NO_FLUSH if piece else z.Z_FINISH)
            packed += out.raw[: len(out) - stream.avail_out]
    assert zlib.decompress(packed) == DATA


def test_bzip2_and_xz_into_one_large_array():
    bzip2, xz = sfi.load("-lbz2", header="bzlib.h"), sfi.load("-llzma", header="lzma.h")
    first, second = np.zeros((2, len(DATA)), np.uint8)
    stream = bzip2.bz_stream(next_out=first, avail_out=len(first))
    assert bzip2.BZ2_bzDecompressInit(stream, 0, 0) == 0
    for piece in pieces(bz2.compress(DATA), 777):
        stream.next_in, stream.avail_in = piece, len(piece)
        assert bzip2.BZ2_bzDecompress(stream) in (bzip2.BZ_OK, bzip2.BZ_STREAM_END)
    stream = xz.lzma_stream(next_out=second, avail_out=len(second))
    assert xz.lzma_stream_decoder(stream, 2**64 - 1, 0) == 0
    for piece in pieces(lzma.compress(DATA, preset=1), 777):
        stream.next_in, stream.avail_in = piece, len(piece)
        assert xz.lzma_code(stream, xz.LZMA_RUN) in (xz.LZMA_OK, xz.LZMA_STREAM_END)
    assert bytes(first) == bytes(second) == DATA


def test_brotli_advances_pointers_in_lists():
    brotli = sfi.load(
        "-lbrotlienc -lbrotlidec -lbrotlicommon", header=["brotli/encode.h", "brotli/decode.h"]
    )
    packed, size = bytearray(len(DATA)), ctypes.c_size_t(len(DATA))
    assert brotli.BrotliEncoderCompress(4, 22, 0, len(DATA), DATA, ctypes.byref(size), packed)
    state = brotli.BrotliDecoderCreateInstance(None, None, None)
    next_out, left = [out := bytearray(len(DATA))], [len(DATA)]
    for piece in pieces(memoryview(packed)[: size.value], 1000):
        brotli.BrotliDecoderDecompressStream(state, [len(piece)], [piece], left, next_out, None)
    assert (out, left) == (DATA, [0])


def test_lz4_looks_back_at_earlier_slices():
    lz4, source, out = sfi.load("-llz4", header="lz4.h"), memoryview(DATA), np.zeros(len(DATA), "B")
    encoder, decoder, packed = lz4.LZ4_createStream(), lz4.LZ4_createStreamDecode(), bytearray(9999)
    total = 0
    for piece, place in zip(pieces(source, 4000), pieces(out, 4000), strict=True):
        size = lz4.LZ4_compress_fast_continue(encoder, piece, packed, len(piece), len(packed), 1)
        done = lz4.LZ4_decompress_safe_continue(decoder, packed, place, size, len(place))
        assert done == len(piece)
        total += size
    assert bytes(out) == DATA and total < len(DATA) * 0.7


def test_libjpeg_keeps_the_size_and_takes_rows():
    jpeg = sfi.load("-ljpeg", header=["stdio.h", "jpeglib.h"])
    picture = np.add.outer(np.arange(120), np.arange(100)).astype(np.uint8)
    errors, out, size = jpeg.sfi.new("struct jpeg_error_mgr"), bytearray(1 << 16), [1 << 16]
    info = jpeg.sfi.new("struct jpeg_compress_struct", [{"err": jpeg.jpeg_std_error(errors)}])
    jpeg.jpeg_CreateCompress(info, jpeg.JPEG_LIB_VERSION, len(bytes(info)))
    jpeg.jpeg_mem_dest(info, destination := [out], size)
    info.image_height, info.image_width = picture.shape
    info.input_components, info.in_color_space = 1, jpeg.JCS_GRAYSCALE
    jpeg.jpeg_set_defaults(info)
    jpeg.jpeg_start_compress(info, True)
    assert jpeg.jpeg_write_scanlines(info, [*picture], len(picture)) == len(picture)
    jpeg.jpeg_finish_compress(info)
    assert destination[0] is out and out[: size[0]].endswith(b"\xff\xd9")

    info, decoded = jpeg.sfi.new("struct jpeg_decompress_struct", [{"err": errors}]), 0 * picture
    jpeg.jpeg_CreateDecompress(info, jpeg.JPEG_LIB_VERSION, len(bytes(info)))
    jpeg.jpeg_mem_src(info, out, size[0])
    jpeg.jpeg_read_header(info, True), jpeg.jpeg_start_decompress(info)
    while info.output_scanline < len(decoded):
        jpeg.jpeg_read_scanlines(info, [decoded[info.output_scanline]], 1)
    assert np.abs(decoded.astype(int) - picture).max() < 8


def test_sqlite_reads_a_static_binding_late_and_returns_tails():
    lib = sfi.load("-lsqlite3", header="sqlite3.h")
    database, statement, tail = ctypes.c_void_p(), [None], [None]
    assert lib.sqlite3_open(":memory:", ctypes.byref(database)) == 0
    assert lib.sqlite3_prepare_v2(database, "select 1; select hex(?)", -1, statement, tail) == 0
    assert lib.sqlite3_prepare_v2(database, tail[0], -1, statement, None) == 0
    blob = bytearray(2)
    assert lib.sqlite3_bind_blob(statement[0], 1, blob, 2, lib.SQLITE_STATIC) == 0
    for content in (b"ab", b"\0\1"):
        blob[:] = content
        assert lib.sqlite3_step(statement[0]) == lib.SQLITE_ROW
        [(expected,)] = sqlite3.connect(":memory:").execute("select hex(?)", [content])
        assert lib.sqlite3_column_text(statement[0], 0).read_string().decode() == expected
        lib.sqlite3_reset(statement[0])
    del blob
    with pytest.raises(sfi.Fault, match="sqlite3_bind_blob: argument arg3"):
        lib.sqlite3_step(statement[0])


def test_pcre2_takes_its_sentinel_length():
    pcre = sfi.load("-lpcre2-8", header="pcre2.h", flags="-DPCRE2_CODE_UNIT_WIDTH=8")
    whole, error, offset = pcre.PCRE2_ZERO_TERMINATED, ctypes.c_int(), ctypes.c_size_t()
    code = pcre.pcre2_compile_8(b"g(o+)", whole, 0, ctypes.byref(error), ctypes.byref(offset), None)
    match = pcre.pcre2_match_data_create_8(2, None)
    assert pcre.pcre2_match_8(code, subject := b"so it gooes", whole, 0, 0, match, None) == 2
    assert pcre.pcre2_substring_copy_bynumber_8(match, 1, out := bytearray(9), size := [9]) == 0
    assert out[: size[0]] == subject[7:9]
