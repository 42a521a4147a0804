//! Divides code where unwind entries and symbols say that its functions are.

use std::ops::Range;

/// A function, or what lies between functions.
#[derive(Clone)]
pub struct Span {
    pub addresses: Range<u64>,
    pub is_described: bool,
}

/// Covers each range of `code` with spans. Functions that overlap share one.
pub fn spans(code: &[Range<u64>], mut functions: Vec<Range<u64>>) -> Vec<Span> {
    functions.sort_unstable_by_key(|it| it.start);
    let mut functions = functions.into_iter().filter(|it| !it.is_empty()).peekable();
    let mut spans: Vec<Span> = Vec::new();
    for range in code {
        let mut covered = range.start;
        while let Some(function) = functions.next_if(|it| it.start < range.end) {
            let end = function.end.min(range.end);
            if function.start >= covered {
                spans.push(Span { addresses: covered..function.start, is_described: false });
                spans.push(Span { addresses: function.start..end, is_described: true });
                covered = end;
            } else if let Some(last) = spans.last_mut().filter(|_| function.start >= range.start) {
                covered = covered.max(end);
                last.addresses.end = covered;
            }
        }
        spans.push(Span { addresses: covered..range.end, is_described: false });
    }
    spans.retain(|span| !span.addresses.is_empty());
    spans
}
