//! `sfi.Module`.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sfi_verifier::{ExportKind, Protect};

use crate::buffer::Source;
use crate::errors::raise;

/// A module that has passed the verifier. `protect` is the weakest protection to accept.
#[pyclass(frozen, module = "sfi")]
pub struct Module(pub sfi_loader::Module);

impl Module {
    fn exported(&self, kind: ExportKind) -> Vec<&str> {
        let exports = self.0.image().exports().iter().filter(|export| export.kind == kind);
        exports.map(|export| export.name.as_str()).collect()
    }
}

fn weakest(protect: &str) -> PyResult<Protect> {
    protect.parse().map_err(|_| PyValueError::new_err("`protect` is \"all\" or \"writes\""))
}

#[pymethods]
impl Module {
    #[new]
    #[pyo3(signature = (path, *, protect = "all"))]
    fn new(py: Python, path: PathBuf, protect: &str) -> PyResult<Self> {
        let weakest = weakest(protect)?;
        let module = py.detach(|| sfi_loader::Module::open_accepting(path, weakest));
        module.map(Self).map_err(raise)
    }

    /// Verifies a module in memory. `name` is for messages.
    #[staticmethod]
    #[pyo3(signature = (name, data, *, protect = "all"))]
    fn from_bytes(py: Python, name: &str, data: Source, protect: &str) -> PyResult<Self> {
        let (bytes, weakest) = (data.bytes().to_vec(), weakest(protect)?);
        py.detach(|| sfi_loader::Module::from_bytes(name, bytes, weakest)).map(Self).map_err(raise)
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// Whether it was built with `--threads`.
    #[getter]
    fn has_threads(&self) -> bool {
        self.0.image().has_threads()
    }

    #[getter]
    fn functions(&self) -> Vec<&str> {
        self.exported(ExportKind::Function)
    }

    #[getter]
    fn variables(&self) -> Vec<&str> {
        self.exported(ExportKind::Data)
    }

    #[getter]
    fn imports(&self) -> &[String] {
        self.0.image().imports()
    }

    fn __repr__(&self) -> String {
        format!("<sfi.Module {}>", self.0.name())
    }
}
