// xml FILE ENCODING...: prints a document's text, and writes it to the working folder in each encoding.
#include <libxml/parser.h>

int main(int count, char **words) {
    xmlDoc *document = xmlReadFile(words[1], NULL, 0);
    if (!document) return puts("not well-formed"), 0;
    puts((char *)xmlNodeGetContent(xmlDocGetRootElement(document)));
    for (int i = 2; i < count; i++) printf("%d\n", xmlSaveFileEnc(words[i], document, words[i]));
}
