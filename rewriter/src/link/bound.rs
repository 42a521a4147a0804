//! Edits the rewritten inputs for the bindings of one link. That is done once, however often the linker runs.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::dynamic::{self, Bindings};
use super::images::ImageLayout;
use super::interface::Renames;
use super::libraries::Libraries;
use super::linker::{Linker, Operand};
use super::{Unit, jobs};
use crate::read::input::File;

#[derive(Clone)]
struct Edited {
    from: PathBuf,
    to: PathBuf,
    image: Option<ImageLayout>,
}

pub struct Binder<'a> {
    units: &'a [Unit],
    libraries: &'a Libraries<'a>,
    bindings: &'a Bindings<'a>,
    renames: &'a Renames,
    /// From the last time, for each unit.
    edited: Vec<Edited>,
}

impl<'a> Binder<'a> {
    pub fn new(units: &'a [Unit], libraries: &'a Libraries, bindings: &'a Bindings, renames: &'a Renames) -> Self {
        Self { units, libraries, bindings, renames, edited: Vec::new() }
    }

    /// Points each unit's operand at its edited form, and tells the linker of the images.
    pub fn bind(&mut self, operands: &mut [Operand], linker: &mut Linker) -> Result<()> {
        let sizes: Vec<usize> = self.units.iter().map(|unit| unit.file.bytes.len()).collect();
        let edited = jobs::map(&sizes, |unit| self.edit(unit, &operands[unit], linker));
        self.edited = edited.into_iter().collect::<Result<_>>()?;
        operands.iter_mut().zip(&self.edited).for_each(|(operand, edited)| operand.path = edited.to.clone());
        linker.arrangement.set_images(self.edited.iter().filter_map(|edited| edited.image.clone()).collect());
        Ok(())
    }

    fn edit(&self, unit: usize, operand: &Operand, linker: &Linker) -> Result<Edited> {
        let library = self.libraries.of_unit(unit);
        // A path in the cache always has the same bytes. An executable's edited form is edited further.
        let lasts = self.units[unit].is_library() && (library.is_none() || library != self.libraries.program());
        if let Some(known) = self.edited.get(unit).filter(|known| lasts && known.from == operand.path) {
            return Ok(known.clone());
        }
        let read = || File::read(&operand.path);
        let edited = match library {
            Some(library) => {
                self.bindings.apply(library, &read()?.bytes).map(|(bytes, image)| (Some(bytes), Some(image)))
            }
            None if self.renames.is_empty() || operand.is_glibc => Ok((None, None)),
            None => dynamic::rename_references(&read()?, self.renames).map(|bytes| (bytes, None)),
        };
        let (bytes, image) = edited.with_context(|| operand.original.display().to_string())?;
        let staged = bytes.map(|bytes| linker.stage(unit, &operand.original, &bytes)).transpose()?;
        Ok(Edited { from: operand.path.clone(), to: staged.unwrap_or_else(|| operand.path.clone()), image })
    }
}
