/* Lays a module out as docs/format.md requires: read-only data, a gap for the gates, code, data, and the images of
   shared objects. */
ENTRY(_start)

/* Left to itself, the linker starts another segment wherever an alignment skips a page. */
PHDRS
{
  constants PT_LOAD FILEHDR PHDRS FLAGS(4);
  code PT_LOAD FLAGS(5);
  data PT_LOAD FLAGS(6);
  @IMAGE_HEADERS@
  dynamic PT_DYNAMIC;
  notes PT_NOTE;
  tls PT_TLS;
  unwind PT_GNU_EH_FRAME;
  stack PT_GNU_STACK FLAGS(6);
}

/* A section with no segment named goes with the one before it. */
SECTIONS
{
  PROVIDE(__executable_start = .);
  . = SIZEOF_HEADERS;
  .note.sfi : { *(.note.sfi) } :constants :notes
  .note : { INPUT_SECTION_FLAGS(SHF_ALLOC) *(.note .note.*) } :constants
  .gnu.hash : { *(.gnu.hash) } :constants
  .dynsym : { *(.dynsym) }
  .dynstr : { *(.dynstr) }
  .rela.plt : { *(.rela.plt) *(.rela.iplt) }
  .rodata :
  {
    PROVIDE_HIDDEN(__sfi_gconv_start = .);
    KEEP(*(.sfi.gconv))
    PROVIDE_HIDDEN(__sfi_gconv_end = .);
    . = ALIGN(4);
    PROVIDE_HIDDEN(__sfi_relro_start = .);
    KEEP(*(.sfi.relro))
    PROVIDE_HIDDEN(__sfi_relro_end = .);
    *(.rodata .rodata.* .rodata1 .lrodata .lrodata.* .gnu.linkonce.r.*)
  }
  .sfi.kept : ONLY_IF_RO { *(.sfi.kept) }
  .sfi.forward : { *(.sfi.forward) }
  .sfi.image.table : { *(.sfi.image.table) }
  /* The room in these is for the entries that describe copies of code. */
  .eh_frame_hdr : { *(.eh_frame_hdr) @FRAME_INDEX_ROOM@ } :constants :unwind
  .eh_frame : ONLY_IF_RO { KEEP(*(.eh_frame)) @FRAMES_ROOM@ } :constants
  .gcc_except_table : { @EXCEPTION_TABLES_ROOM@ *(.gcc_except_table .gcc_except_table.*) } :constants

  . = ALIGN(4096) + @GATE_AREA_SIZE@;
  .init : { KEEP(*(SORT_NONE(.init))) } :code
  .fini : { KEEP(*(SORT_NONE(.fini))) }
  .plt : { *(.plt) *(.iplt) }
  .plt.got : { *(.plt.got) }
  .text :
  {
    *(.text.unlikely .text.*_unlikely .text.unlikely.* .text.exit .text.exit.*)
    *(.text.startup .text.startup.*)
    *(.text.hot .text.hot.*)
    *(SORT(.text.sorted.*))
    *(.text .text.* .ltext .ltext.* .gnu.linkonce.t.* .gnu.warning)
  }
  /* The linker puts code sections with other names here. A page apart from all those comes the code
     that uses x87, MMX or control state, so that the loader sees when a domain first runs it. */
  .sfi.x87 ALIGN(4096) : { *(.sfi.x87) BYTE(0xcc) . = ALIGN(4096); } =0xcccccccc
  HIDDEN(__sfi_code_end = .);
  PROVIDE(etext = .);
  PROVIDE(_etext = .);
  PROVIDE(__etext = .);

  .tdata : { PROVIDE_HIDDEN(__tdata_start = .); *(.tdata .tdata.* .gnu.linkonce.td.*) @PROGRAM_THREAD_LOCAL@ } :data :tls
  .tbss : { *(.tbss .tbss.* .gnu.linkonce.tb.* .tcommon) }
  .preinit_array :
  {
    PROVIDE_HIDDEN(__preinit_array_start = .);
    KEEP(*(.preinit_array))
    PROVIDE_HIDDEN(__preinit_array_end = .);
  } :data
  .init_array :
  {
    PROVIDE_HIDDEN(__init_array_start = .);
    KEEP(*(.sfi.init.relocated))
    @LIBRARIES_INIT@
    KEEP(*(.sfi.init.started))
    KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) SORT_BY_INIT_PRIORITY(.ctors.*)))
    KEEP(*(.init_array .ctors))
    PROVIDE_HIDDEN(__init_array_end = .);
  } :data
  .fini_array :
  {
    HIDDEN(__sfi_destructors_start = .);
    @LIBRARIES_FINI@
    KEEP(*(.sfi.fini.plugins))
    KEEP(*(SORT_BY_INIT_PRIORITY(.fini_array.*) SORT_BY_INIT_PRIORITY(.dtors.*)))
    KEEP(*(.fini_array .dtors))
    HIDDEN(__sfi_destructors_end = .);
    PROVIDE_HIDDEN(__fini_array_end = .);
  }
  .sfi.kept : ONLY_IF_RW { *(.sfi.kept) }
  .eh_frame : ONLY_IF_RW { KEEP(*(.eh_frame)) }
  .data.rel.ro : { *(.data.rel.ro .data.rel.ro.* .gnu.linkonce.d.rel.ro.*) }
  .dynamic : { *(.dynamic) } :data :dynamic
  .got : { *(.got) *(.igot) } :data
  .got.plt : { *(.got.plt) *(.igot.plt) } :data
  .data :
  {
    *(.data .data.* .data1 .ldata .ldata.* .gnu.linkonce.d.*)
    PROVIDE_HIDDEN(__sfi_ready_start = .);
    @LIBRARIES_READY@
    PROVIDE_HIDDEN(__sfi_ready_end = .);
  }
  _edata = .;
  PROVIDE(edata = .);
  . = .;
  __bss_start = .;
  .bss : { *(.dynbss .bss .bss.* .lbss .lbss.* .gnu.linkonce.b.*) *(COMMON) *(LARGE_COMMON) }
  . = ALIGN(8);
  _end = .;
  PROVIDE(end = .);

  @IMAGES@
  HIDDEN(__sfi_end = .);

  /* All but ordinary code and constants is kept through this, and the rest only if something reaches it. */
  .sfi.roots 0 : { KEEP(*(.sfi.roots)) }
  .sfi.inputs 0 : { KEEP(*/sfi-inputs.o(.sfi.inputs)) }
  /DISCARD/ : { *(.note.GNU-stack .sfi.policy .sfi.original .sfi.provenance .sfi.inputs @UNUSED@) }
}

/* The gaps that belong to the loader, as distances from the module. */
HIDDEN(__sfi_jump_table = ADDR(.init) - @GATE_AREA_SIZE@ + @JUMP_TABLE_OFFSET@);
HIDDEN(__sfi_syscall = __sfi_jump_table + @SYSCALL_GATE_OFFSET@);
HIDDEN(__sfi_base = ADDR(.note.sfi) - SIZEOF_HEADERS - @BASE_DISTANCE@);
/* In the guard zone. */
HIDDEN(__sfi_nowhere = __sfi_base - 0xe00000);
