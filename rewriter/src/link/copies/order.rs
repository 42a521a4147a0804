//! Orders the copies, after Pettis and Hansen (PLDI 1990): the heaviest edges fall through, a function lies beside its
//! busiest caller, and what seldom runs comes after all the rest.

use std::collections::BTreeMap;

use super::graph::{Alignment, Graph, Node, NodeId, Step};
use crate::x86::assembler::Jump;

/// A chain is cold if none of it runs as often as this fraction of its function's busiest block.
const COLD: f64 = 1e-3;
/// A place is aligned if it gets this fraction of all taken branches.
const WORTH_ALIGNING: f64 = 2e-4;
/// A jump that falls through is also an instruction less.
const JUMP_BONUS: f64 = 1.1;
/// So that a branch stays as the compiler had it, unless the profile clearly says otherwise.
const NOT_TAKEN_BONUS: f64 = 1.05;

const CACHE_LINE: u32 = 64;
/// Before a loop, whose entry runs through it: two instructions.
const MOST_RUN_PADDING: u32 = 18;

pub fn arrange(mut graph: Graph) -> Graph {
    let mut chains = chains(graph.nodes.len(), fall_throughs(&graph));
    let heat = |chain: &[NodeId]| chain.iter().map(|&id| graph.nodes[id].weight).fold(0.0, f64::max);
    let hosts = graph.nodes.iter().map(|node| node.host + 1).max().unwrap_or(0);
    let mut host_heat = vec![0.0_f64; hosts];
    graph.nodes.iter().for_each(|node| host_heat[node.host] = host_heat[node.host].max(node.weight));

    let mut groups = self::chains(hosts, calls(&graph));
    let group_heat = |group: &[usize]| group.iter().map(|&host| host_heat[host]).fold(0.0, f64::max);
    groups.sort_by(|one, other| group_heat(other).total_cmp(&group_heat(one)));
    let mut rank = vec![0; hosts];
    groups.into_iter().flatten().enumerate().for_each(|(place, host)| rank[host] = place);

    // Nodes are numbered in the order of the original, which keeps its loops together.
    chains.sort_by_cached_key(|chain| {
        let host = graph.nodes[chain[0]].host;
        (heat(chain) == 0.0, heat(chain) < host_heat[host] * COLD, rank[host], chain.iter().copied().min())
    });
    graph.order = chains.concat();
    align(&mut graph);
    graph
}

/// Each edge that could be one, with what that would gain.
fn fall_throughs(graph: &Graph) -> Vec<(NodeId, NodeId, f64)> {
    let mut edges = Vec::new();
    for (from, node) in graph.nodes.iter().enumerate() {
        let next = node.next.map(|edge| (edge, if node.branch.is_some() { NOT_TAKEN_BONUS } else { JUMP_BONUS }));
        let taken = node.branch.filter(|(jump, _)| matches!(jump, Jump::If(_))).map(|(_, edge)| (edge, 1.0));
        for (edge, bonus) in next.into_iter().chain(taken) {
            let Some(to) = graph.node_of(edge.to).filter(|&to| graph.nodes[to].host == node.host) else { continue };
            // Code that never ran keeps its own order, apart from the rest.
            let is_unused = node.weight == 0.0 && graph.nodes[to].weight == 0.0 && bonus > 1.0;
            if edge.weight > 0.0 || is_unused {
                edges.push((from, to, edge.weight * bonus));
            }
        }
    }
    edges
}

/// From one function's main copy to another's.
fn calls(graph: &Graph) -> Vec<(usize, usize, f64)> {
    let mut weights: BTreeMap<(usize, usize), f64> = BTreeMap::new();
    for node in &graph.nodes {
        for (to, weight) in taken_edges(graph, node, None) {
            *weights.entry((node.host, graph.nodes[to].host)).or_default() += weight;
        }
    }
    weights.into_iter().map(|((from, to), weight)| (from, to, weight)).collect()
}

/// The calls and branches of a node, but for one that falls into `following`.
fn taken_edges(graph: &Graph, node: &Node, following: Option<NodeId>) -> Vec<(NodeId, f64)> {
    let calls = node.steps.iter().filter_map(|(_, step)| match step {
        Step::Call(to) => Some((graph.node_of(*to)?, node.weight)),
        _ => None,
    });
    let edges = node.next.into_iter().chain(node.branch.map(|(_, edge)| edge));
    let edges = edges.filter_map(|edge| Some((graph.node_of(edge.to)?, edge.weight)));
    calls.chain(edges.filter(|&(to, _)| Some(to) != following)).collect()
}

/// Joins items end to start by the heaviest edges first.
fn chains(count: usize, mut edges: Vec<(usize, usize, f64)>) -> Vec<Vec<usize>> {
    edges.sort_by(|one, other| other.2.total_cmp(&one.2));
    let (mut next, mut is_first) = (vec![None; count], vec![true; count]);
    // For the first and the last item of a chain, the one at its other end.
    let mut other_end: Vec<usize> = (0..count).collect();
    for (from, to, _) in edges {
        if next[from].is_none() && is_first[to] && other_end[from] != to {
            (next[from], is_first[to]) = (Some(to), false);
            let (first, last) = (other_end[from], other_end[to]);
            (other_end[first], other_end[last]) = (last, first);
        }
    }
    let firsts = (0..count).filter(|&item| is_first[item]);
    firsts.map(|first| std::iter::successors(Some(first), |&item| next[item]).collect()).collect()
}

/// A processor fetches by cache lines, so a branch to the start of one brings it the most instructions.
fn align(graph: &mut Graph) {
    let mut fallen_into = vec![0.0; graph.nodes.len()];
    for pair in graph.order.windows(2) {
        let node = &graph.nodes[pair[0]];
        let edges = node.next.into_iter().chain(node.branch.map(|(_, edge)| edge));
        fallen_into[pair[1]] = edges.filter(|edge| graph.node_of(edge.to) == Some(pair[1])).map(|it| it.weight).sum();
    }
    let taken = |id: NodeId, node: &Node| (node.weight - fallen_into[id]).max(0.0);
    let total: f64 = graph.nodes.iter().enumerate().map(|(id, node)| taken(id, node)).sum();
    for (id, node) in graph.nodes.iter_mut().enumerate() {
        let taken = taken(id, node);
        node.alignment = match fallen_into[id] {
            _ if taken <= total * WORTH_ALIGNING => None,
            fallen if fallen * 16.0 <= taken => Some(Alignment { boundary: CACHE_LINE, most_padding: CACHE_LINE }),
            fallen if fallen * 2.0 <= taken => Some(Alignment { boundary: CACHE_LINE, most_padding: MOST_RUN_PADDING }),
            _ => None,
        };
    }
}
