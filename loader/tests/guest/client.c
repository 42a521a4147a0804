/* A program with an import. */
long host_value(void);

int main(void) { return host_value(); }
