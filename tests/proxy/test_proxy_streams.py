"""A `FILE *` that the program passes, and when the library may use it."""

from proxying import hostile_library, program

HEADER = """
#include <stdio.h>
void use_file(FILE *file);
void use_data(void *data);
int next(void);
int peek(void);
int next_out_of_turn(void);
"""
LIBRARY = """
#include "reader.h"
static FILE *kept;
void use_file(FILE *file) { kept = file; }
void use_data(void *data) {}
int next(void) { return fgetc(kept); }
int peek(void) { return ungetc(fgetc(kept), kept); }
int next_out_of_turn(void) { return fgetc(kept); }
"""
RULES = """
version = 1
library.headers = ["reader.h"]
functions.use_file.file = { link = "stream", kept = true, slot = "source", used_by = ["next", "peek"] }
functions.use_data.data = { link = "data", slot = "source" }
"""
PROGRAM = """
#include "reader.h"
int main(void) {
  use_file(stdin);
  printf("%c", next()), printf("%c", getchar()), printf("%c", peek()), printf("%c", getchar());
  printf(" %d ", next_out_of_turn()), printf("%c", next());
  use_data("");
  printf(" %d ", next()), printf("%c", getchar());
}
"""


def test_the_two_take_turns_until_the_stream_is_replaced(new_proxies, tmp_path):
    files = {"reader.h": HEADER, "reader.c": LIBRARY, "reader.toml": RULES, "main.c": PROGRAM}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    library = hostile_library(tmp_path, "libreader.so", tmp_path / "reader.c")
    proxies = new_proxies().add(library, "--marshalling", tmp_path / "reader.toml")
    done = proxies.run(program(tmp_path / "main", tmp_path / "main.c", library), stdin="abcdef")
    assert done.stdout == "abcc -1 d -1 e"
