/* What the domain exports: crypt(3), but with null for a failure. */
const char *hash(const char *password, const char *setting);
