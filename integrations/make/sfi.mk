# Rules for GNU Make that build modules, their stubs and their embedded forms. The manual is docs/builds.md.
#
#   include $(shell sfi-config --makefile)
#   decoder.sfi: decoder.o
#   decoder.sfi: SFI_LDLIBS = -lz
#   host.o: decoder_stubs.h

sfi_pkg_config = $(shell PKG_CONFIG_PATH="$$(sfi-config --pkg-config-dir)" pkg-config $1)
SFI_HOST_CFLAGS := $(call sfi_pkg_config,--cflags sfi)
SFI_HOST_LIBS := $(call sfi_pkg_config,--libs sfi)
SFI_HOST_STATIC_LIBS := $(call sfi_pkg_config,--libs sfi-static)

SFI_HEADERS ?= $(*F).h
SFI_DEPS ?= .sfi-deps

sfi_record = $(SFI_DEPS)/$(subst /,+,$@)

%.sfi.o: %.o
	sfi-rewrite $(SFI_POLICY) $< -o $@

%.sfi.a: %.a
	sfi-rewrite $(SFI_POLICY) $< -o $@

# Make compares only dates, so it would keep an instrumented module after SFI_PROFILE took the place of --instrument.
# Each link therefore records its options, and a module is out of date when they differ from the record.
sfi_link_options = $(SFI_POLICY) $(SFI_LDFLAGS) $(addprefix --profile=,$(SFI_PROFILE))
sfi_options = $(strip options: $(sfi_link_options) $(SFI_LDLIBS))
sfi_last_options = $(shell cat $(sfi_record).options 2>/dev/null)
sfi_equal = $(and $(findstring $1,$2),$(findstring $2,$1))
sfi_if_changed = $(if $(call sfi_equal,$(sfi_options),$(sfi_last_options)),,sfi-options-changed)

# The module's own prerequisites are its inputs. All else that the last link read, such as system libraries, are
# prerequisites of a stamp, which keeps them out of $^. With no inputs the rule must not match, or Make would go through
# it to replace a hand-written auth_module.h.
.SECONDEXPANSION:
%.sfi: $$(if $$^,$$@.stamp $$(sfi_if_changed),$$@.has-no-inputs)
	@mkdir -p $(SFI_DEPS) && touch $<
	sfi-link $(sfi_link_options) -o $@ $(filter-out $< sfi-options-changed,$^) $(SFI_LDLIBS) --depfile $(sfi_record).d --depfile-target $<
	@printf '%s\n' '$(subst ','\'',$(sfi_options))' > $(sfi_record).options

%.sfi.stamp:
	@mkdir -p $(@D) && touch $@

define sfi_stubs
@mkdir -p $(SFI_DEPS)
sfi-stubs $< --lang $1 -o $(@D) $(addprefix --header ,$(SFI_HEADERS)) $(filter -I% -D%,$(CPPFLAGS)) $(SFI_STUBFLAGS) --depfile $(sfi_record).d
endef

%_stubs.h: %.sfi
	$(call sfi_stubs,c)

%_stubs.hpp: %.sfi
	$(call sfi_stubs,c++)

%_stubs.rs: %.sfi
	$(call sfi_stubs,rust)

%_stubs.py: %.sfi
	$(call sfi_stubs,python)

%_glue.c: %.sfi
	$(call sfi_stubs,glue)

%_module.o %_module.h: %.sfi
	sfi-embed $< -o $(@D)

# Make deletes what only a chain of pattern rules led to. The tools never leave half a file.
.PRECIOUS: %.sfi %.sfi.stamp %_glue.c

# These rules must not become the default goal.
sfi_goal := $(.DEFAULT_GOAL)
.PHONY: sfi-options-changed
sfi-options-changed:
-include $(wildcard $(SFI_DEPS)/*.d)
.DEFAULT_GOAL := $(sfi_goal)
