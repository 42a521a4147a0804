"""Expat's description, under programs that are not changed, and with a library that lies."""

import re

import pytest
from proxying import HOSTILE, HOSTS, hostile_library, program

from support import run

NAME = "libexpat.so.1"
FILES = {
    "main.xml": """<?xml version="1.0" encoding="UTF-8" standalone="no"?>
<!DOCTYPE book PUBLIC "-//x//book" "book.dtd" [
<!ENTITY chapter SYSTEM "chapter.xml"> <!ENTITY empty ""> <!ENTITY who "wörld">
<!NOTATION gif PUBLIC "gif"> <!NOTATION png SYSTEM "png"> <!ENTITY cover SYSTEM "cover.png" NDATA png>
]>
<?style plain?><!-- first -->
<book xmlns="urn:a" xmlns:b="urn:b" key="k" b:lang="en">&who;&empty;<![CDATA[<raw>]]>&chapter;<p xmlns=""/>
"""
    + '<line n="1">text &amp; more</line>\n' * 400
    + "</book>",
    "book.dtd": """<!ELEMENT book (#PCDATA | p | line)*> <!ELEMENT p (a?, (b | c)+)>
<!ATTLIST book key ID #REQUIRED kind (x | y) "x">""",
    "chapter.xml": '<?xml encoding="ISO-8859-1"?><chapter n="1">one</chapter>',
    "broken.xml": "<a>\n<b></a>",
    "windows.xml": '<?xml version="1.0" encoding="windows-1252"?><a/>',
}
PYTHON = """
import pyexpat, sys, xml.dom.minidom, xml.etree.ElementTree as tree
parser = pyexpat.ParserCreate(namespace_separator=" ")
parser.specified_attributes = True
for name in dir(parser):
    if name.endswith("Handler"):
        setattr(parser, name, lambda *given, name=name: print(name, ascii(given)) or 1)
def entity(context, base, system, public):
    return parser.ExternalEntityParserCreate(context).ParseFile(open(f"{sys.argv[1]}/{system}", "rb"))
parser.ExternalEntityRefHandler = entity
parser.SetParamEntityParsing(pyexpat.XML_PARAM_ENTITY_PARSING_ALWAYS)
parser.ParseFile(open(f"{sys.argv[1]}/main.xml", "rb"))
print(ascii(xml.dom.minidom.parse(f"{sys.argv[1]}/main.xml").toxml()), pyexpat.features)
print(tree.tostring(tree.fromstring(b"<?xml version='1.0' encoding='koi8-r'?><a b='c'>\\xc1</a>")))
try:
    tree.parse(f"{sys.argv[1]}/broken.xml")
except tree.ParseError as error:
    print(error)
"""
LIES = {
    "crash": "XML_Parse has failed",
    "old handler": "may not call comment now",
    "untimely handler": "may not call end_element now",
    "end with no start": "depth > 0",
    "end in an entity": "depth > 0",
    "stray block": "a block that it has not been given",
    "block freed twice": "a block that it has not been given",
    "released twice": "can_release",
    "children": "model: children",
    "nameless child": "given(name)",
    "null name": "name: the callee made it null",
    "null attributes": "atts: the callee made it null",
    "null value": "atts: the callee made it null",
    "wild value": "start_element: atts",
    "long text": "characters: s",
    "negative text": "its length is negative",
    "null system id": "given(systemId)",
    "attribute count": "return <= attributes",
    "id index": "return < attributes",
    "context offset": "offset <= size",
    "context size": "XML_GetInputContext: its result",
    "long event": "return <= context_left",
    "negative event": "return >= 0",
    "long event first": "event_size <= size",
    "unknown status": "XML_STATUS_SUSPENDED",
    "unknown error": "last_error",
    "error with no code": "has_failed",
}


@pytest.fixture(scope="module")
def proxies(new_proxies):
    return new_proxies().add(NAME)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for name, text in FILES.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def told(new_proxies, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    liar = new_proxies().add(hostile_library(folder, NAME, HOSTILE / "expat_liar.c"))
    victim = program(folder / "victim", HOSTS / "expat_victim.c", "-fsanitize=address", "-lexpat")
    return lambda lie: liar.run(victim, lie, env={"ASAN_OPTIONS": "detect_leaks=0"})


def test_every_function_has_a_description():
    assert run("sfi-proxy", NAME, "--list").stdout == ""


@pytest.mark.parametrize(
    "options",
    ["", "-r", "-n", "-x", "-p -n", "-c", "-m", "-m -n -p", "-N -p", "-e UTF-8 -a 50 -b 900000"],
)
def test_xmlwf_writes_the_same(proxies, documents, tmp_path, options):
    proxies.agree("xmlwf", "-d", ".", *options.split(), documents / "main.xml", cwd=tmp_path)


@pytest.mark.parametrize(
    "command", ["broken.xml", "-r broken.xml", "-s main.xml", "-w windows.xml"]
)
def test_xmlwf_finds_the_same_errors(proxies, documents, tmp_path, command):
    *options, name = command.split()
    proxies.agree("xmlwf", *options, documents / name, cwd=tmp_path, status=2)


def test_the_real_library_is_not_loaded(proxies, documents):
    proxies.serve("xmlwf", documents / "main.xml")


def test_python_parses_the_same(proxies, documents, tmp_path):
    proxies.serve("/usr/bin/python3", "-c", "import pyexpat")
    proxies.agree("/usr/bin/python3", "-c", PYTHON, documents, cwd=tmp_path)


CONVERTED = r"""
#include <expat.h>
#include <stdio.h>
#include <string.h>

static void other(void *parser, const char *text, int length) { printf("%d ", XML_GetCurrentByteCount(parser)); }

static void end(void *parser, const char *name) {
    int count = XML_GetCurrentByteCount(parser), offset, size;
    XML_DefaultCurrent(parser);
    XML_GetInputContext(parser, &offset, &size);
    printf("%d %d %d %d\n", count, offset, size, XML_GetCurrentByteCount(parser));
}

int main(void) {
    const char *text = "<?xml version='1.0' encoding='ISO-8859-1'?><root>x</root>";
    XML_Parser parser = XML_ParserCreate(NULL);
    XML_UseParserAsHandlerArg(parser);
    XML_SetDefaultHandler(parser, other), XML_SetEndElementHandler(parser, end);
    return !XML_Parse(parser, text, strlen(text), 1);
}
"""


def test_an_event_that_moves_as_it_is_converted(proxies, tmp_path):
    (source := tmp_path / "converted.c").write_text(CONVERTED)
    proxies.agree(program(tmp_path / "host", source, "-lexpat"), cwd=tmp_path)


def test_allocators_encodings_resets_and_pauses(proxies, tmp_path):
    host = program(tmp_path / "host", HOSTS / "expat_host.c", "-fsanitize=address", "-lexpat")
    proxies.agree(host, cwd=tmp_path, env={"ASAN_OPTIONS": "detect_leaks=0"})


@pytest.mark.parametrize("lie", LIES)
def test_a_lie_is_an_error_of_one_parser(told, lie):
    done = told(lie)
    assert done.stdout == "failed\nfine\n"
    assert re.match(f"lie: {lie}\n.*{re.escape(LIES[lie])}", done.stderr), done.stderr


@pytest.mark.parametrize("lie", ["forged data", "forged parser"])
def test_the_library_has_no_say_in_a_handlers_first_argument(told, lie):
    done = told(lie)
    assert (done.stdout, done.stderr) == ("fine\nfine\n", f"lie: {lie}\n")
