//! Finds the calls that cannot return. In a shared object the callee is in sight, and what follows
//! such a call is another path's code or another function's.

use super::{Edges, Flow, NodeId, Program, Role};

pub fn mark_dead_ends(program: &mut Program) {
    let pairs = program
        .node_ids()
        .flat_map(|id| [program[id].next, program[id].target].into_iter().flatten().map(move |to| (to, id)));
    let dependents = Edges::new(program.nodes.len(), pairs);
    // Whether control may get from each node back to its function's caller.
    let mut returns = vec![false; program.nodes.len()];
    let mut pending: Vec<NodeId> = program.node_ids().collect();
    while let Some(id) = pending.pop() {
        if !returns[id as usize] && may_return(program, id, &returns) {
            returns[id as usize] = true;
            pending.extend(dependents.from(id).iter().filter(|&&it| !returns[it as usize]));
        }
    }
    for node in program.nodes.iter_mut().filter(|node| node.flow == Flow::Call && node.role != Role::CallForAddress) {
        node.is_dead_end = node.target.is_some_and(|callee| !returns[callee as usize]);
    }
}

fn may_return(program: &Program, id: NodeId, returns: &[bool]) -> bool {
    let node = &program[id];
    let from = |to: Option<NodeId>| to.is_none_or(|to| returns[to as usize]);
    match node.flow {
        Flow::Stop => false,
        Flow::Return | Flow::IndirectJump => true,
        Flow::Next => from(node.next),
        Flow::Jump => from(node.target),
        Flow::Branch => from(node.target) || from(node.next),
        Flow::Call if node.role == Role::CallForAddress => true,
        Flow::Call | Flow::IndirectCall => {
            let is_last = program.following(node).is_none_or(|next| next.starts_function);
            from(node.target) && from(node.next) && !(is_last && node.target.is_none())
        }
    }
}
