/* Uses the parts of Expat that xmlwf and Python do not, and prints all that it is told. */

#define XML_DTD
#include <expat.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

static int blocks, requests, refuse_at;
static jmp_buf way_out;

static int is_refused(void) { return ++requests == refuse_at; }
static void *allocate(size_t size) { return is_refused() ? NULL : (blocks++, malloc(size)); }
static void *reallocate(void *old, size_t size) { return is_refused() ? NULL : (blocks += !old, realloc(old, size)); }
static void release(void *block) { blocks -= !!block, free(block); }
static const XML_Memory_Handling_Suite suite = {allocate, reallocate, release};

static void parse(XML_Parser parser, const char *text, int is_final) {
  int status = XML_Parse(parser, text, strlen(text), is_final), code = XML_GetErrorCode(parser);
  printf("status %d, %s at %ld\n", status, code ? XML_ErrorString(code) : "fine", XML_GetCurrentByteIndex(parser));
}

static void start(void *parser, const char *name, const char **attributes) {
  int offset, size;
  const char *context = XML_GetInputContext(parser, &offset, &size);
  printf("<%s of %s: %.*s, %d given, id %d", name, (char *)XML_GetUserData(parser), XML_GetCurrentByteCount(parser),
         context + offset, XML_GetSpecifiedAttributeCount(parser), XML_GetIdAttributeIndex(parser));
  printf(" %.2s", XML_GetInputContext(parser, &offset, NULL) + offset);
  while (*attributes) printf(" %s", *attributes++);
  puts(">");
  if (!strcmp(name, "pause")) XML_StopParser(parser, XML_TRUE);
  if (!strcmp(name, "jump")) longjmp(way_out, 1);
  if (!strcmp(name, "raw")) XML_DefaultCurrent(parser);
}

static void end(void *data, const char *name) { printf("</%s>\n", name); }
static void text(void *data, const char *bytes, int length) { printf("[%.*s]\n", length, bytes); }
static void comment(void *data, const char *words) { printf("%s for %s\n", words, data ? (char *)data : "nobody"); }

static void print_model(const XML_Content *model) {
  printf("(%d %d %s", model->type, model->quant, model->name ? model->name : "-");
  for (unsigned i = 0; i < model->numchildren; i++) print_model(&model->children[i]);
  printf(")");
}

static void declare(void *parser, const char *name, XML_Content *model) {
  print_model(model);
  int before = blocks;
  XML_FreeContentModel(parser, model);
  printf(" %s frees %d\n", name, before - blocks);
}

static int convert(void *data, const char *bytes) { return *(int *)data + (unsigned char)bytes[1]; }
static void forget(void *data) { printf("released %d\n", data ? *(int *)data : 0), free(data); }

static int encoding(void *data, const char *name, XML_Encoding *info) {
  printf("%s for %s: %d %d\n", name, (char *)data, info->map[200], info->data || info->convert || info->release);
  for (int i = 0; i < 128; i++) info->map[i] = i;
  info->release = forget;
  if (strcmp(name, "pairs")) return XML_STATUS_OK;
  info->map[0x80] = -2, info->convert = convert, info->data = malloc(sizeof(int));
  *(int *)info->data = 0x400;
  return XML_STATUS_OK;
}

static int entity(XML_Parser parser, const char *context, const char *base, const char *system, const char *public) {
  printf("entity %s in %s\n", system ? system : "of the program's", base);
  XML_Parser child = XML_ExternalEntityParserCreate(parser, context, NULL);
  printf("reset %d, data %s\n", XML_ParserReset(child, NULL), (char *)XML_GetUserData(child));
  parse(child, context ? "<?xml encoding='plain'?><inner/>" : "<!ELEMENT foreign ANY>", 1);
  XML_ParserFree(child);
  return XML_STATUS_OK;
}

static int entity_with_argument(XML_Parser argument, const char *context, const char *base, const char *system,
                                const char *public) {
  printf("%s: %s\n", (char *)argument, system);
  return XML_STATUS_ERROR;
}

static XML_Parser prepared(XML_Parser parser) {
  XML_SetUserData(parser, "mine");
  XML_UseParserAsHandlerArg(parser);
  XML_SetElementHandler(parser, start, end);
  XML_SetCharacterDataHandler(parser, text);
  XML_SetElementDeclHandler(parser, declare);
  XML_SetExternalEntityRefHandler(parser, entity);
  XML_SetUnknownEncodingHandler(parser, encoding, "encodings");
  return parser;
}

static void everything(XML_Parser parser) {
  XML_SetBase(prepared(parser), "base");
  XML_UseForeignDTD(parser, XML_TRUE);
  XML_SetParamEntityParsing(parser, XML_PARAM_ENTITY_PARSING_ALWAYS);
  parse(parser,
        "<?xml version='1.0' encoding='pairs'?><!DOCTYPE a [<!ELEMENT a (b?, (c | d)+, e*)><!ELEMENT b EMPTY>"
        "<!ATTLIST a key ID #IMPLIED other CDATA 'usual'><!ENTITY far SYSTEM 'far.xml'>]>"
        "<a x='' key='k'>\x80\x10&far;</a>",
        1);
  printf("base %s\n", XML_GetBase(parser));

  printf("reset %d", XML_ParserReset(parser, NULL));
  printf(", data %d\n", XML_GetUserData(parser) != NULL);
  XML_SetCommentHandler(parser, comment);
  XML_SetEndElementHandler(parser, end);
  parse(parser, "<?xml version='1.0' encoding='plain'?><!DOCTYPE a [<!ENTITY e SYSTEM 'e'>]><a><!--one--><b/>", 0);
  XML_SetUserData(parser, "later");
  XML_SetExternalEntityRefHandler(parser, entity_with_argument);
  XML_SetExternalEntityRefHandlerArg(parser, "argument");
  parse(parser, "<!--two-->&e;</a>", 1);
  XML_ParserFree(parser);
  printf("%d blocks are left\n", blocks);
}

static void *resume(void *parser) { return (void *)(long)XML_ResumeParser(parser); }

static void pause_and_jump(void) {
  XML_Parser parser = prepared(XML_ParserCreateNS(NULL, '|'));
  XML_SetDefaultHandler(parser, text);
  const char *document = "<a xmlns='n'><pause xmlns=''/><raw xmlns=''/></a>";
  strcpy(XML_GetBuffer(parser, 4096), document);
  printf("status %d\n", XML_ParseBuffer(parser, strlen(document), 1));
  XML_ParsingStatus status;
  XML_GetParsingStatus(parser, &status);
  printf("%d %d %d\n", status.parsing, status.finalBuffer, XML_GetBuffer(parser, 1) != NULL);
  pthread_t thread;
  void *result;
  pthread_create(&thread, NULL, resume, parser);
  pthread_join(thread, &result);
  printf("resumed %ld, %d\n", (long)result, XML_Parse(parser, "", -1, 1));
  XML_ParserFree(parser);

  parser = prepared(XML_ParserCreate("UTF-8"));
  if (!setjmp(way_out)) parse(parser, "<a><jump/></a>", 1);
  char *block = strcpy(XML_MemMalloc(parser, 5), "kept");
  puts(block = XML_MemRealloc(parser, block, 1 << 20));
  XML_MemFree(parser, block);
  XML_ParserFree(parser);
}

int main(void) {
  XML_Expat_Version version = XML_ExpatVersionInfo();
  printf("%s %d.%d.%d\n", XML_ExpatVersion(), version.major, version.minor, version.micro);
  for (const XML_Feature *it = XML_GetFeatureList(); it->feature; it++) printf("%s %ld\n", it->name, it->value);
  printf("%d %d %d\n", !XML_ErrorString(1000), XML_Parse(NULL, "", 0, 1), XML_GetSpecifiedAttributeCount(NULL));
  everything(XML_ParserCreate(NULL));
  everything(XML_ParserCreate_MM(NULL, &suite, "|"));
  pause_and_jump();
  for (refuse_at = 1; refuse_at < 20; refuse_at++) {
    requests = 0;
    XML_Parser parser = XML_ParserCreate_MM(NULL, &suite, NULL);
    if (parser) {
      printf("%d", XML_SetBillionLaughsAttackProtectionMaximumAmplification(parser, refuse_at / 10.0f));
      parse(parser, "<a b='c'><d/></a>", 1);
    }
    XML_ParserFree(parser);
    printf("%d blocks are left\n", blocks);
  }
}
