//! Copies every function with counters: one for each block and each branch not taken, and the targets of indirect branches.

use super::blocks::{Block, Exit, Text, counters_of};
use super::functions::Functions;
use super::graph::{Edge, Graph, Node, Step, To};
use super::profile::{FUNCTION_WORDS, HEADER_WORDS};

const WORD: u64 = 8;

/// `counters` is the address of what [`super::profile::blank`] gives.
pub fn graph(functions: &Functions, counters: u64) -> Graph {
    let mut graph = Graph::default();
    let mut counter = counters + HEADER_WORDS as u64 * WORD;
    for (id, function) in functions.all.iter().enumerate() {
        counter += FUNCTION_WORDS as u64 * WORD;
        for block in &function.blocks {
            let start = block.body.start;
            let mut node = Node { function: id, host: id, is_entry: start == function.code.start, ..Node::default() };
            node.steps = vec![(start, Step::Count(counter)), (start, Step::Copy(block.body.clone()))];
            node.last = block.body.end;
            end(&mut node, &functions.text, block, counter + WORD);
            graph.main_copies.insert(start, graph.nodes.len());
            if let Exit::Branch(..) = block.exit {
                let mut not_taken =
                    Node { function: id, host: id, last: node.last, next: node.next, ..Node::default() };
                not_taken.push(Step::Count(counter + WORD));
                node.go_to(To::Node(graph.nodes.len() + 1), 0.0);
                graph.nodes.extend([node, not_taken]);
            } else {
                graph.add(node);
            }
            counter += counters_of(block) as u64 * WORD;
        }
    }
    graph.order = (0..graph.nodes.len()).collect();
    graph
}

fn end(node: &mut Node, text: &Text, block: &Block, targets: u64) {
    match &block.exit {
        Exit::Fall => {}
        Exit::Jump(target) => return node.go_to(To::Block(*target), 0.0),
        Exit::Branch(jump, target) => node.branch = Some((*jump, Edge { to: To::Block(*target), weight: 0.0 })),
        Exit::Call(target) => node.push(Step::Call(To::Block(*target))),
        Exit::IndirectCall(guard) | Exit::IndirectJump(guard) | Exit::Return(guard) => match guard.target {
            Some(target) => {
                node.load_target(text, block, guard);
                node.push(Step::NoteTarget(target, targets));
                node.finish_guard(text, block, guard, target);
            }
            None => node.copy_exit(text, block, guard),
        },
        Exit::Original => return node.go_to(To::Original(block.body.start), 0.0),
    }
    if matches!(block.exit, Exit::Call(_) | Exit::IndirectCall(_)) {
        node.end_call(text, block);
    }
    if !matches!(block.exit, Exit::IndirectJump(_) | Exit::Return(_)) {
        node.go_to(To::Block(block.next), 0.0);
    }
}
