"""Libraries that export what the linker makes for each one."""

from proxying import hostile_library, program


def test_a_library_may_export_init_and_fini(new_proxies, tmp_path):
    (header := tmp_path / "old.h").write_text("int answer(void);")
    (source := tmp_path / "old.c").write_text(
        "static int value; void _init(void) { value = 42; } void _fini(void) {}"
        " int answer(void) { return value; }"
    )
    (main := tmp_path / "main.c").write_text("int answer(void); int main() { return answer(); }")
    library = hostile_library(tmp_path, "libold.so", source, "-nostartfiles")
    proxies = new_proxies().add(library, "--header", header)
    proxies.run(program(tmp_path / "main", main, library), status=42)
