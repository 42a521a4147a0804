// archive OPTIONS FILE: lists and extracts an archive in the working folder, and packs it again in each format.
#include <archive.h>
#include <archive_entry.h>
#include <locale.h>
#include <stdio.h>

static const char *const FORMATS[][2] = {
    {"pax", ""}, {"gnutar", "hdrcharset=EUC-JP"}, {"zip", "hdrcharset=UTF-8"}, {"zip", "hdrcharset=CP932"},
    {"cpio", "hdrcharset=KOI8-R"}, {"7zip", "compression=deflate"},
};

static void report(const char *step, struct archive *archive, int status) {
    if (status != ARCHIVE_OK) printf("%s: %d %s\n", step, status, archive_error_string(archive));
}

static struct archive *open_input(char **words) {
    struct archive *input = archive_read_new();
    archive_read_support_format_all(input);
    report("options", input, archive_read_set_options(input, words[1]));
    report("open", input, archive_read_open_filename(input, words[2], 4096));
    return input;
}

static struct archive_entry *next_entry(struct archive *input) {
    struct archive_entry *entry;
    int status = archive_read_next_header(input, &entry);
    if (status == ARCHIVE_EOF) return NULL;
    report("read", input, status);
    return status >= ARCHIVE_WARN ? entry : NULL;
}

int main(int count, char **words) {
    if (!setlocale(LC_ALL, "")) return 1;
    struct archive *input = open_input(words);
    for (struct archive_entry *entry; (entry = next_entry(input));) {
        printf("%s %lld", archive_entry_pathname(entry) ?: "(none)", (long long)archive_entry_mtime(entry));
        for (const wchar_t *wide = archive_entry_pathname_w(entry); wide && *wide; wide++) printf(" %x", *wide);
        puts("");
        report("extract", input, archive_read_extract(input, entry, ARCHIVE_EXTRACT_TIME | ARCHIVE_EXTRACT_PERM));
    }
    archive_read_free(input);

    for (size_t number = 0; number < sizeof FORMATS / sizeof *FORMATS; number++) {
        char name[20], data[4096];
        sprintf(name, "%zu.%s", number, FORMATS[number][0]);
        struct archive *output = archive_write_new();
        archive_write_set_format_by_name(output, FORMATS[number][0]);
        report("options", output, archive_write_set_options(output, FORMATS[number][1]));
        report("create", output, archive_write_open_filename(output, name));
        input = open_input(words);
        for (struct archive_entry *entry; (entry = next_entry(input));) {
            report(name, output, archive_write_header(output, entry));
            for (long size; (size = archive_read_data(input, data, sizeof data)) > 0;)
                archive_write_data(output, data, size);
        }
        report("close", output, archive_write_close(output));
        archive_write_free(output);
        archive_read_free(input);
    }
}
