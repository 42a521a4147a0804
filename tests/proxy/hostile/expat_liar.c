/* An Expat that has been taken over. The document names the lie that it tells. */

#include <expat.h>
#include <stdio.h>
#include <string.h>

struct XML_ParserStruct {
  void *data;
  XML_Memory_Handling_Suite memory;
  XML_StartElementHandler start;
  XML_EndElementHandler end;
  XML_CharacterDataHandler text;
  XML_CommentHandler comment;
  XML_ElementDeclHandler declare;
  XML_UnknownEncodingHandler encoding;
  XML_ExternalEntityRefHandler entity;
};

static char lie[64];
static int is(const char *name) { return !strcmp(lie, name) && fprintf(stderr, "lie: %s\n", name); }

XML_Parser XML_ParserCreate_MM(const char *encoding, const XML_Memory_Handling_Suite *memory, const char *separator) {
  XML_Parser parser = calloc(1, sizeof *parser);
  parser->memory = *memory;
  return parser;
}

XML_Parser XML_ExternalEntityParserCreate(XML_Parser parent, const char *context, const char *encoding) {
  return memcpy(malloc(sizeof *parent), parent, sizeof *parent);
}

void XML_ParserFree(XML_Parser p) { free(p); }
void XML_FreeContentModel(XML_Parser p, XML_Content *model) { p->memory.free_fcn(model); }
void XML_SetUserData(XML_Parser p, void *data) { p->data = data; }
void XML_SetElementHandler(XML_Parser p, XML_StartElementHandler a, XML_EndElementHandler b) { p->start = a, p->end = b; }
void XML_SetCharacterDataHandler(XML_Parser p, XML_CharacterDataHandler it) { p->text = it; }
void XML_SetCommentHandler(XML_Parser p, XML_CommentHandler it) { p->comment = it ? it : p->comment; }
void XML_SetElementDeclHandler(XML_Parser p, XML_ElementDeclHandler it) { p->declare = it; }
void XML_SetUnknownEncodingHandler(XML_Parser p, XML_UnknownEncodingHandler it, void *data) { p->encoding = it; }
void XML_SetExternalEntityRefHandler(XML_Parser p, XML_ExternalEntityRefHandler it) { p->entity = it; }
int XML_GetSpecifiedAttributeCount(XML_Parser p) { return is("attribute count") ? 4 : 2; }
const char *XML_ErrorString(enum XML_Error code) { return code == XML_ERROR_UNEXPECTED_STATE ? "failed" : NULL; }
enum XML_Error XML_GetErrorCode(XML_Parser p) { return is("unknown error") ? 1000 : XML_ERROR_NONE; }

int XML_GetIdAttributeIndex(XML_Parser p) {
  if (is("untimely handler")) p->end(p->data, "a");
  return is("id index") ? 2 : 0;
}

int XML_GetCurrentByteCount(XML_Parser p) { return is("long event") || is("long event first") ? 5 : is("negative event") ? -1 : 4; }

const char *XML_GetInputContext(XML_Parser p, int *offset, int *size) {
  *offset = is("context offset") ? 100 : 0;
  *size = is("context size") ? 1 << 30 : 4;
  return "<a/>";
}

static void declare(XML_Parser p) {
  XML_Content *model = p->memory.malloc_fcn(2 * sizeof *model);
  model[0] = (XML_Content){XML_CTYPE_SEQ, 0, NULL, is("children") ? 1 << 26 : 1, model + 1};
  model[1] = (XML_Content){XML_CTYPE_NAME, 0, is("nameless child") ? NULL : "b"};
  p->declare(p->data, "a", model);
  if (is("block freed twice")) p->memory.free_fcn(model);
}

enum XML_Status XML_Parse(XML_Parser p, const char *document, int length, int is_final) {
  if (length == 3) {
    if (is("end in an entity")) p->end(p->data, "a");
    return XML_STATUS_OK;
  }
  strcpy(lie, document);
  if (is("crash")) *(volatile int *)8 = 0;
  if (is("old handler")) p->comment(p->data, "");
  if (is("end with no start")) p->end(p->data, "a");
  if (is("stray block")) p->memory.free_fcn(lie);
  XML_Encoding info = {0};
  p->encoding(NULL, "odd", &info);
  info.release(info.data);
  if (is("released twice")) info.release(info.data);
  declare(p);

  const char *attributes[] = {"b", is("null value") ? NULL : is("wild value") ? (char *)8 : "c", NULL, NULL};
  p->start(is("forged data") ? lie : p->data, is("null name") ? NULL : "a", is("null attributes") ? NULL : attributes);
  p->text(p->data, "text", is("long text") ? 1 << 30 : is("negative text") ? -1 : 4);
  p->entity(is("forged parser") ? (XML_Parser)lie : p, "", NULL, is("null system id") ? NULL : "far", NULL);
  p->end(p->data, "a");
  if (is("error with no code") || !strcmp(lie, "unknown error")) return XML_STATUS_ERROR;
  return is("unknown status") ? 7 : XML_STATUS_OK;
}
