//! What a module says of itself, for the tools that describe it.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sfi_verifier::{ExportKind, Kind, Rejection};

#[pyclass(frozen, get_all, module = "sfi._native")]
pub struct Notes {
    policy: String,
    is_library: bool,
    functions: Vec<String>,
    variables: Vec<String>,
    imports: Vec<String>,
}

#[pyfunction]
pub fn read_notes(data: &[u8]) -> PyResult<Option<Notes>> {
    let (claim, exports, imports) = match sfi_verifier::read_unverified(data) {
        Ok(notes) => notes,
        Err(Rejection::NotAModule(_)) => return Ok(None),
        Err(rejection) => return Err(PyValueError::new_err(rejection.to_string())),
    };
    let names = |kind| exports.iter().filter(|export| export.kind == kind).map(|export| export.name.clone()).collect();
    let threads = if claim.threads { " --threads" } else { "" };
    Ok(Some(Notes {
        policy: format!("--mode {} --protect {}{threads}", claim.mode, claim.protect),
        is_library: claim.kind == Kind::Library,
        functions: names(ExportKind::Function),
        variables: names(ExportKind::Data),
        imports,
    }))
}
