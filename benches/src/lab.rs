//! Fixtures that neighbouring cells share.

use std::any::Any;
use std::fmt;
use std::rc::Rc;

use anyhow::Result;
use rustix::process::{Resource, Rlimit};

use crate::{Backing, Cell, Options, Plan, Site};

/// The error of a cell that this machine cannot run, with the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

struct Fixture {
    key: String,
    value: Rc<dyn Any>,
    is_wanted: bool,
}

/// Builds cells. A fixture lasts for as long as one cell after another asks for it.
pub struct Lab {
    /// The run's options.
    pub options: Options,
    fixtures: Vec<Fixture>,
}

impl Lab {
    /// A lab with no fixtures yet. Raises this process's limit on descriptors as far as it may.
    pub fn new(options: Options) -> Self {
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        Self { options, fixtures: Vec::new() }
    }

    /// Sets up a cell.
    pub fn build(&mut self, plan: &Plan) -> Result<Cell> {
        self.fixtures.iter_mut().for_each(|fixture| fixture.is_wanted = false);
        let cell = (plan.build)(self);
        self.fixtures.retain(|fixture| fixture.is_wanted);
        cell
    }

    /// The fixture named `key`, made by `make` unless the previous cell used it too.
    pub fn shared<T: Any>(
        &mut self,
        key: &str,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Rc<T>> {
        for fixture in self.fixtures.iter_mut().filter(|fixture| fixture.key == key) {
            if let Ok(value) = fixture.value.clone().downcast() {
                fixture.is_wanted = true;
                return Ok(value);
            }
        }
        // Fixtures are large: make room first.
        self.fixtures.retain(|fixture| fixture.is_wanted);
        let value = Rc::new(make(self)?);
        self.fixtures.push(Fixture { key: key.into(), value: value.clone(), is_wanted: true });
        Ok(value)
    }

    /// A new, empty site with room for `bytes` of files.
    pub fn site(&self, backing: Backing, bytes: u64) -> Result<Rc<Site>> {
        Site::new(&self.options, backing, bytes, &[]).map(Rc::new)
    }
}
