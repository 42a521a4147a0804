//! Values that later layers keep with something, by their types.

use std::any::Any;
use std::convert::Infallible;
use std::sync::Arc;

use sfi_os::sync::{Mutex, locked};

/// At most one value of each type.
#[derive(Default)]
pub struct Attachments(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Attachments {
    /// `make` runs under no lock. If two threads race, both get the first one's value.
    pub fn get_or_try_make<T: Any + Send + Sync, E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<Arc<T>, E> {
        let find = |all: &[Arc<dyn Any + Send + Sync>]| all.iter().find_map(|each| each.clone().downcast().ok());
        if let Some(known) = find(&locked(&self.0)) {
            return Ok(known);
        }
        let new = Arc::new(make()?);
        let mut all = locked(&self.0);
        Ok(find(&all).unwrap_or_else(|| {
            all.push(new.clone());
            new.clone()
        }))
    }

    pub fn get_or_make<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let Ok(value) = self.get_or_try_make(|| Ok::<_, Infallible>(make()));
        value
    }
}
