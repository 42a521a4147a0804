/* Parses its argument, believing all that it is told. Then it goes on with a parser that it had made before. */

#include <expat.h>
#include <stdio.h>
#include <string.h>

struct state {
  XML_Parser parser;
  int *open;
  int depth;
};

static volatile size_t seen;
static int asks_size_first;

static void start(void *data, const char *name, const char **attributes) {
  struct state *state = data;
  state->open[state->depth++] = strlen(name);
  for (int i = 0; attributes[i]; i += 2) seen += strlen(attributes[i + 1]);
  for (int i = 0, count = XML_GetSpecifiedAttributeCount(state->parser); i < count; i++) seen += strlen(attributes[i]);
  int id = XML_GetIdAttributeIndex(state->parser), offset, size;
  if (id >= 0) seen += strlen(attributes[id + 1]);
  int event_size = asks_size_first ? XML_GetCurrentByteCount(state->parser) : 0;
  const char *context = XML_GetInputContext(state->parser, &offset, &size);
  if (!asks_size_first) event_size = XML_GetCurrentByteCount(state->parser);
  if (context) seen += context[offset] + context[size - 1] + !memchr(context + offset, '?', event_size);
}

static void end(void *data, const char *name) {
  struct state *state = data;
  seen += state->open[--state->depth];
}

static void text(void *data, const char *bytes, int length) { seen += bytes[length - 1]; }

static void walk(const XML_Content *model) {
  if (model->type == XML_CTYPE_NAME) seen += strlen(model->name);
  for (unsigned i = 0; i < model->numchildren; i++) walk(&model->children[i]);
}

static void declare(void *data, const char *name, XML_Content *model) {
  walk(model);
  XML_FreeContentModel(((struct state *)data)->parser, model);
}

static int encoding(void *data, const char *name, XML_Encoding *info) {
  info->data = malloc(1), info->release = free;
  return XML_STATUS_OK;
}

static int entity(XML_Parser parser, const char *context, const char *base, const char *system, const char *public) {
  if (parser != ((struct state *)XML_GetUserData(parser))->parser) abort();
  XML_Parser child = XML_ExternalEntityParserCreate(parser, context, NULL);
  int status = XML_Parse(child, system, strlen(system), 1);
  XML_ParserFree(child);
  return status;
}

static struct state *new_state(void) {
  struct state *state = calloc(1, sizeof *state);
  state->open = calloc(8, sizeof(int));
  XML_Parser parser = state->parser = XML_ParserCreate_MM(NULL, &(XML_Memory_Handling_Suite){malloc, realloc, free}, NULL);
  XML_SetUserData(parser, state);
  XML_SetElementHandler(parser, start, end);
  XML_SetCharacterDataHandler(parser, text);
  XML_SetElementDeclHandler(parser, declare);
  XML_SetUnknownEncodingHandler(parser, encoding, NULL);
  XML_SetExternalEntityRefHandler(parser, entity);
  /* One that has been taken back. */
  XML_SetCommentHandler(parser, (XML_CommentHandler)abort);
  XML_SetCommentHandler(parser, NULL);
  return state;
}

static void parse(struct state *state, const char *document) {
  int status = XML_Parse(state->parser, document, strlen(document) + 1, 1);
  printf("%s\n", status == XML_STATUS_OK ? "fine" : XML_ErrorString(XML_GetErrorCode(state->parser)));
  XML_SetUserData(state->parser, &status);
  if (XML_GetUserData(state->parser) != &status) abort();
  XML_ParserFree(state->parser);
}

int main(int count, char **arguments) {
  struct state *other = new_state();
  asks_size_first = strstr(arguments[1], "first") != NULL;
  parse(new_state(), arguments[1]);
  parse(other, "nothing");
}
