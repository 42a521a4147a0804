"""Makes the inputs for real libraries."""

import base64
import io
import struct
import tarfile
import zipfile
import zlib

PIXELS = bytes(
    (x * 16 + y * 7 * colour) % 256 for y in range(16) for x in range(16) for colour in range(3)
)


def pdf():
    """No font is embedded, so poppler needs the system's, and its character maps for the Japanese."""

    def stream(data, entries=""):
        data = zlib.compress(data)
        return (
            f"<< {entries} /Filter /FlateDecode /Length {len(data)} >> stream\n".encode()
            + data
            + b"\nendstream"
        )

    def page(contents):
        return f"""<< /Type /Page /Parent 2 0 R /MediaBox [0 0 300 200] /Contents {contents} 0 R /Resources <<
            /Font << /Sans {simple_font("Helvetica")} /Serif {simple_font("Times-Bold")}
                     /Named {simple_font("DejaVuSansMono")} /Japanese {japanese_font} >>
            /XObject << /Picture 7 0 R >> /ExtGState << /Half << /ca 0.5 /BM /Multiply >> >>
            /Shading << /Fade << /ShadingType 2 /ColorSpace /DeviceCMYK /Coords [0 0 300 200]
                /Function << /FunctionType 2 /Domain [0 1] /C0 [0 0 0 0] /C1 [0.6 0 0.3 0] /N 2 >> >> >> >> >>"""

    def simple_font(name):
        return f"<< /Type /Font /Subtype /TrueType /BaseFont /{name} /Encoding /WinAnsiEncoding >>"

    def text(font, height, words, encoding="cp1252"):
        return f"BT /{font} 15 Tf 20 {height} Td <{words.encode(encoding).hex()}> Tj ET "

    japanese_font = """<< /Type /Font /Subtype /Type0 /BaseFont /Mincho /Encoding /90ms-RKSJ-H /DescendantFonts [<<
        /Type /Font /Subtype /CIDFontType2 /BaseFont /Mincho
        /CIDSystemInfo << /Registry (Adobe) /Ordering (Japan1) /Supplement 2 >> >>] >>"""
    words = text("Sans", 160, "Déjà vu, for 5 €") + text("Serif", 120, "Größe façade")
    words += text("Named", 80, "naïve œuvre") + text("Japanese", 40, "日本語の文書", "cp932")
    drawing = "/Fade sh /Half gs 1 0 0 rg 20 20 m 90 250 200 -50 280 180 c 150 10 l f "
    drawing += "q 80 20 -20 80 150 60 cm /Picture Do Q 0.9 0.3 -0.3 0.9 30 0 cm " + text(
        "Serif", 50, "slanted"
    )
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R 4 0 R] /Count 2 >>",
        page(5),
        page(6),
        stream(words.encode()),
        stream(drawing.encode()),
        stream(
            PIXELS,
            "/Subtype /Image /Width 16 /Height 16 /ColorSpace /DeviceRGB /BitsPerComponent 8",
        ),
        f"<< /Title <feff{'Résumé 履歴書'.encode('utf-16-be').hex()}> /CreationDate (D:20231114221320) >>",
    ]
    file, table = b"%PDF-1.5\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%b\nendobj\n" % (
            number,
            body.encode() if isinstance(body, str) else body,
        )
    trailer = f"trailer << /Size {len(objects) + 1} /Root 1 0 R /Info {len(objects)} 0 R >>"
    return file + f"{table}{trailer}\nstartxref\n{len(file)}\n%%EOF\n".encode()


def png():
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    rows = b"".join(b"\0" + PIXELS[start : start + 48] for start in range(0, len(PIXELS), 48))
    chunks = [
        b"IHDR" + struct.pack(">II5B", 16, 16, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def svg(body, encoding="UTF-8"):
    return f"""<?xml version="1.0" encoding="{encoding}"?>
        <svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" viewBox="0 0 200 200">
        {body}</svg>""".encode(encoding)


def svg_of_text():
    return svg("""<g id="text" font-size="14">
        <text x="5" y="20" font-family="sans-serif">Déjà vu: office AVA</text>
        <text x="5" y="50" font-family="serif" font-weight="bold">Größe, Ελλάδα, Жук</text>
        <text x="5" y="80" font-family="monospace" font-style="italic">naïve œuvre</text>
        <text x="5" y="110" font-family="no such font">שלום مرحبا</text>
        <text x="5" y="140" xml:lang="my">မြန်မာစာ</text>
        <text x="5" y="170" xml:lang="th">ภาษาไทย</text></g>""")


def svg_of_effects():
    """Its pictures are one in line, and `picture.png` beside it."""
    return svg(
        f"""<radialGradient id="fade"><stop stop-color="gold"/><stop offset="1" stop-color="teal"/></radialGradient>
        <filter id="soft"><feTurbulence baseFrequency="0.05" seed="3"/>
            <feDisplacementMap in="SourceGraphic" scale="12"/><feGaussianBlur stdDeviation="2"/></filter>
        <circle cx="100" cy="100" r="80" fill="url(#fade)" filter="url(#soft)"/>
        <image width="60" height="60" xlink:href="data:image/png;base64,{base64.b64encode(png()).decode()}"/>
        <image x="130" y="130" width="60" height="60" opacity="0.7" xlink:href="picture.png"/>
        <text id="text" x="40" y="90" transform="rotate(10)">Привет, № 1</text>""",
        "windows-1251",
    )


def tar(names, tar_format, encoding):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format, encoding=encoding) as archive:
        for name in names:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(name.encode()), 1_700_000_000
            archive.addfile(entry, io.BytesIO(name.encode()))
    return file.getvalue()


def zip_file(names, encoding):
    """Only names in UTF-8 say what they are in. Any other is as an old Windows would write it."""

    class Entry(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding), self.flag_bits | (encoding == "utf-8") << 11

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(Entry(name, (2023, 7, 14, 12, 0, 0)), name)
    return file.getvalue()
