//! The linker scripts that stand in for libraries, such as glibc's `libm.a`.

/// The names in its `GROUP` and `INPUT` commands, or None if it is anything but such a script.
pub fn inputs(bytes: &[u8]) -> Option<Vec<String>> {
    // A comment may be in any encoding.
    let text = String::from_utf8_lossy(bytes);
    let mut rest = text.trim_start_matches('\u{feff}');
    let mut names = Vec::new();
    // The commands that are open.
    let mut commands: Vec<&str> = Vec::new();
    let mut is_library = false;
    while let Some(token) = next_token(&mut rest)? {
        let mut ahead = rest;
        if next_token(&mut ahead)? == Some("(") {
            rest = ahead;
            is_library |= matches!(token, "GROUP" | "INPUT");
            commands.push(token);
            continue;
        }
        match (token, *commands.last()?) {
            (")", _) => drop(commands.pop()),
            (_, "GROUP" | "INPUT" | "AS_NEEDED") => names.push(token.to_string()),
            (_, "OUTPUT_FORMAT" | "OUTPUT_ARCH") => {}
            _ => return None,
        }
    }
    (is_library && commands.is_empty()).then_some(names)
}

/// Why a file that is neither ELF nor an archive gives no [`inputs`].
pub fn complaint(bytes: &[u8]) -> &'static str {
    let has = |text: &str, command| text.split(command).skip(1).any(|rest| rest.trim_start().starts_with('('));
    let text = String::from_utf8_lossy(bytes);
    match has(&text, "GROUP") || has(&text, "INPUT") {
        true => {
            "not an ELF object or archive, and a linker script may hold only GROUP, INPUT, AS_NEEDED, OUTPUT_FORMAT and OUTPUT_ARCH"
        }
        false => "not an ELF object or archive",
    }
}

/// The outer None is an unclosed comment or quotation, the inner the end.
fn next_token<'a>(rest: &mut &'a str) -> Option<Option<&'a str>> {
    let is_space = |letter: char| letter.is_whitespace() || matches!(letter, ',' | ';');
    *rest = rest.trim_start_matches(is_space);
    while let Some(comment) = rest.strip_prefix("/*") {
        *rest = comment.split_once("*/")?.1.trim_start_matches(is_space);
    }
    let (token, after) = match rest.strip_prefix('"') {
        Some(quoted) => quoted.split_once('"')?,
        None if rest.is_empty() => return Some(None),
        None => {
            let end = rest.find(|letter| is_space(letter) || matches!(letter, '(' | ')'));
            rest.split_at(end.unwrap_or(rest.len()).max(1))
        }
    };
    *rest = after;
    Some(Some(token))
}

#[cfg(test)]
mod tests {
    use super::inputs;

    #[test]
    fn reads_the_names() {
        let script =
            "/* a\r\ncomment */ OUTPUT_FORMAT(elf64-x86-64)\r\nGROUP ( /a.a, \"b c.a\" AS_NEEDED(-lm) )INPUT(d.o);";
        assert_eq!(inputs(script.as_bytes()).unwrap(), ["/a.a", "b c.a", "-lm", "d.o"]);
    }

    #[test]
    fn refuses_other_text() {
        for text in ["hello", "int main() {}", "GROUP(a", "GROUP(a) /*", "SECTIONS { }", "EXTERN(f) INPUT(a)", "(", ")"]
        {
            assert_eq!(inputs(text.as_bytes()), None, "{text}");
        }
    }
}
