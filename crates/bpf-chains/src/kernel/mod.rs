//! The engine that has the kernel verify and run an object, through aya.

mod sys;

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use aya::Ebpf;
use aya::programs::{SocketFilter, TestRun, TestRunOptions};

use self::sys::{Direction, transfer};
use crate::link::CONTEXT_SECTION;
use crate::{Arena, Engine, Exit, Fault, FaultKind, Program};

/// A program loaded into the kernel, with the privileges of this process.
///
/// The kernel's verifier takes the place of checks and fuel, and refuses what it cannot prove.
/// Only the low 32 bits of r0 come back, and no instruction number.
pub struct Kernel {
    program: Arc<Program>,
    /// The kernel holds one copy of the program's memory, so runs take turns.
    loaded: Mutex<Ebpf>,
}

impl Kernel {
    /// Loads `object`, from which `program` was linked.
    pub fn new(object: &[u8], program: Arc<Program>) -> io::Result<Self> {
        let refusal = |message| io::Error::new(io::ErrorKind::InvalidInput, message);
        // aya would leave them null.
        if program.has_pointers {
            return Err(refusal(
                "in the kernel, an initial value cannot be an address; use an index",
            ));
        }
        let mut loaded = std::panic::catch_unwind(|| Ebpf::load(&Vec::from(object)))
            .map_err(|_| refusal("aya cannot parse the object"))?
            .map_err(io::Error::other)?;
        for (_, entry) in loaded.programs_mut() {
            let entry: &mut SocketFilter = entry.try_into().map_err(io::Error::other)?;
            entry.load().map_err(io::Error::other)?;
        }
        Ok(Self { program, loaded: Mutex::new(loaded) })
    }

    fn run_in(&self, loaded: &Ebpf, bytes: &mut [u8]) -> Option<u32> {
        let layout = &self.program.layout;
        let variables = layout.sections.iter().filter(|(_, at)| at.start >= layout.writable.start);
        let shared = variables
            .map(|(name, at)| (name.as_str(), at))
            .chain([(CONTEXT_SECTION, &layout.context)])
            .filter_map(|(name, at)| Some((loaded.map(name)?, at)));
        for (map, at) in shared.clone() {
            transfer(map, Direction::ToKernel, &mut bytes[at.clone()])?;
        }
        let entry: &SocketFilter = loaded.programs().next()?.1.try_into().ok()?;
        // The kernel insists on a packet, which the program never looks at.
        let options = TestRunOptions { data_in: Some(&[0; 64]), ..TestRunOptions::new() };
        let value = entry.test_run(options).ok()?.return_value;
        for (map, at) in shared {
            transfer(map, Direction::FromKernel, &mut bytes[at.clone()])?;
        }
        Some(value)
    }
}

impl Engine for Kernel {
    fn program(&self) -> &Arc<Program> {
        &self.program
    }

    fn run(&self, arena: &mut Arena, fuel: u32) -> Result<Exit, Fault> {
        let loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        // The kernel does not say what the program wrote.
        arena.highest_store = self.program.layout.context.end;
        let value = self.run_in(&loaded, arena.bytes_for(&self.program));
        let value = value.ok_or(FaultKind::Kernel.at(0))?;
        Ok(Exit { value: value.into(), instruction: 0, fuel })
    }
}
