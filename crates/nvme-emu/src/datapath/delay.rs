//! Completions that the timing model holds back.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Authorized, Issuer, Progress};
use crate::failure::Outcome;
use crate::request::Op;
use crate::timing::Model;

/// Commands that have been served, in the order in which they are due.
#[derive(Default)]
pub struct Delayed(VecDeque<(Instant, Issuer, Outcome)>);

impl Delayed {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Finishes a transfer on the memory medium now, and keeps its completion until it is due.
    #[cold]
    pub fn hold<'g>(
        &mut self,
        model: &Model,
        authorized: &Authorized<'g>,
        progress: Progress<'g>,
    ) -> Progress<'g> {
        let request = &authorized.request;
        let due = model.book(Instant::now(), request.op != Op::Read, request.len);
        let outcome = match progress {
            Progress::Copy(copy) => copy.run(),
            Progress::Done(outcome) => outcome,
            other => return other,
        };
        let at = self.0.partition_point(|held| held.0 <= due);
        self.0.insert(at, (due, authorized.issuer, outcome));
        Progress::Started
    }

    pub fn pop_due(&mut self) -> Option<(Issuer, Outcome)> {
        let due = self.0.pop_front_if(|held| held.0 <= Instant::now());
        due.map(|(_, issuer, outcome)| (issuer, outcome))
    }
}
