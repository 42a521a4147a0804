//! Options that were meant for a C compiler or its linker, as `pkg-config --static --libs` prints them.
//!
//! Each becomes one of ours, or is dropped because it cannot matter to a module. Any other is an error, as to
//! ignore `--wrap` or `--defsym` would change what the program does.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail};

use Meaning::{Nothing, Ours};
use Value::{Absent, Prefix, Required};

enum Value {
    Absent,
    /// The next word, or what follows `=` or a one-letter option.
    Required,
    /// The option stands for all that start with it.
    Prefix,
}

enum Meaning {
    Nothing,
    Ours(&'static str),
}

/// Names, with one leading hyphen left off or two.
type Table = [(&'static [&'static str], Value, Meaning)];

const COMPILER: &Table = &[
    (&["pthread"], Absent, Ours("-lpthread")),
    (&["fopenmp"], Absent, Ours("-lgomp")),
    (&["static", "static-pie", "static-libgcc", "static-libstdc++", "pie", "no-pie", "rdynamic"], Absent, Nothing),
    (&["m64", "fPIC", "fpic", "fPIE", "fpie", "fexceptions", "pipe", "g"], Absent, Nothing),
    (&["O", "std=", "march=", "mtune=", "fstack-protector", "fuse-ld=", "fvisibility"], Prefix, Nothing),
    (&["R"], Required, Ours("--rpath-link")),
    (&["I", "D", "isystem"], Required, Nothing),
];

const LINKER: &Table = &[
    (&["whole-archive"], Absent, Ours("--whole-archive")),
    (&["no-whole-archive"], Absent, Ours("--no-whole-archive")),
    (&["push-state"], Absent, Ours("--push-state")),
    (&["pop-state"], Absent, Ours("--pop-state")),
    // All archives form one group, and nothing is left for a dynamic linker to do.
    (&["start-group", "end-group", "(", ")", "as-needed", "no-as-needed", "no-undefined"], Absent, Nothing),
    (&["E", "export-dynamic", "Bstatic", "Bdynamic", "Bsymbolic", "Bsymbolic-functions"], Absent, Nothing),
    (&["enable-new-dtags", "disable-new-dtags", "gc-sections", "no-gc-sections", "eh-frame-hdr"], Absent, Nothing),
    (&["O", "build-id", "sort-common"], Prefix, Nothing),
    (&["rpath-link", "rpath", "R"], Required, Ours("--rpath-link")),
    (&["z", "hash-style", "exclude-libs"], Required, Nothing),
    (&["undefined", "u"], Required, Ours("-u")),
    (&["library-path", "L"], Required, Ours("-L")),
    (&["library", "l"], Required, Ours("-l")),
];

pub fn translate(arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let mut translated = Vec::new();
    // An option's value may be in the next `-Wl,`, so a run of them is read as a whole.
    let mut for_linker: Vec<OsString> = Vec::new();
    let mut words = arguments.into_iter();
    while let Some(word) = words.next() {
        if let Some(list) = word.as_bytes().strip_prefix(b"-Wl,") {
            let parts = list.split(|&byte| byte == b',').filter(|part| !part.is_empty());
            for_linker.extend(parts.map(|part| OsStr::from_bytes(part).into()));
        } else if word == "-Xlinker" {
            for_linker.push(words.next().context("-Xlinker needs a value")?);
        } else {
            translated.extend(from_linker(std::mem::take(&mut for_linker))?);
            if word == "--" {
                translated.extend([word].into_iter().chain(words.by_ref()));
            } else {
                translated.extend(look_up(COMPILER, &word, &mut words)?.unwrap_or(vec![word]));
            }
        }
    }
    translated.extend(from_linker(for_linker)?);
    Ok(translated)
}

fn from_linker(arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let mut translated = Vec::new();
    let mut words = arguments.into_iter();
    while let Some(word) = words.next() {
        match look_up(LINKER, &word, &mut words)? {
            Some(ours) => translated.extend(ours),
            None if !word.as_bytes().starts_with(b"-") => translated.push(word),
            None => bail!("the linker option {} is not supported", word.display()),
        }
    }
    Ok(translated)
}

/// Takes the option's value from `rest` if it is there.
fn look_up(table: &Table, word: &OsStr, rest: &mut impl Iterator<Item = OsString>) -> Result<Option<Vec<OsString>>> {
    let Some(option) = word.as_bytes().strip_prefix(b"-") else { return Ok(None) };
    for (names, kind, meaning) in table {
        for name in *names {
            let option = option.strip_prefix(b"-").filter(|_| name.len() > 1).unwrap_or(option);
            let value = match (kind, option.strip_prefix(name.as_bytes())) {
                (Absent, Some([])) | (Prefix, Some(_)) => None,
                (Required, Some([])) => Some(rest.next().with_context(|| format!("{} needs a value", word.display()))?),
                (Required, Some([b'=', value @ ..])) if name.len() > 1 => Some(OsStr::from_bytes(value).into()),
                (Required, Some(value)) if name.len() == 1 => Some(OsStr::from_bytes(value).into()),
                _ => continue,
            };
            return Ok(Some(match meaning {
                Ours(ours) => [ours.into()].into_iter().chain(value).collect(),
                // The one keyword that changes which links succeed, and with what.
                Nothing if *name == "z" && value.is_some_and(|keyword| keyword == "muldefs") => return Ok(None),
                Nothing => Vec::new(),
            }));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    fn translate(line: &str) -> Result<String, String> {
        let words = super::translate(line.split(' ').map(Into::into).collect()).map_err(|error| error.to_string())?;
        Ok(words.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn keeps_what_matters_in_order() {
        for (given, meant) in [
            ("-L/a -pthread -Wl,-E -Wl,--export-dynamic -l:libb.a", "-L/a -lpthread -l:libb.a"),
            ("-Wl,-rpath -Wl,/a -R/b -Wl,-z,relro,-znow a.o", "--rpath-link /a --rpath-link /b a.o"),
            ("-R /c -Wl,-rpath=/d,-rpath-link,/e", "--rpath-link /c --rpath-link /d --rpath-link /e"),
            (
                "-Wl,--whole-archive,-la,b.a -lc -Xlinker -no-whole-archive",
                "--whole-archive -l a b.a -lc --no-whole-archive",
            ),
            ("-Wl,-u,f,--undefined=g,-uh -Xlinker -L -Xlinker a,b", "-u f -u g -u h -L a,b"),
            ("-o m.sfi --export f --mode match -- -pthread", "-o m.sfi --export f --mode match -- -pthread"),
        ] {
            assert_eq!(translate(given).unwrap(), meant);
        }
    }

    #[test]
    fn refuses_what_would_change_the_program() {
        assert_eq!(translate("-Wl,--wrap,malloc").unwrap_err(), "the linker option --wrap is not supported");
        assert_eq!(translate("-Wl,-rpath a.o").unwrap_err(), "-rpath needs a value");
        assert!(translate("-Wl,-z,muldefs").is_err());
        assert!(translate("-Wl,--unresolved-symbols=ignore-all").is_err());
    }
}
