// sqlite FILE [ro]: runs each line of its input, on the first or second connection as the line's first digit says.
// With `ro` the second can only read.
#include <sqlite3.h>
#include <stdio.h>

static int print_row(void *unused, int count, char **values, char **names) {
    for (int i = 0; i < count; i++) printf("%s%c", values[i] ?: "NULL", i + 1 < count ? '|' : '\n');
    return 0;
}

int main(int count, char **words) {
    sqlite3 *connections[2];
    int second = count > 2 ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE;
    if (sqlite3_open(words[1], &connections[0]) || sqlite3_open_v2(words[1], &connections[1], second, NULL)) return 1;
    for (char line[999]; fgets(line, sizeof line, stdin);) {
        sqlite3 *connection = connections[*line == '2'];
        if (sqlite3_exec(connection, line + 1, print_row, NULL, NULL))
            printf("%c: %d %s\n", *line, sqlite3_extended_errcode(connection), sqlite3_errmsg(connection));
    }
    return sqlite3_close(connections[0]) || sqlite3_close(connections[1]);
}
