//! The cells, a module for each subject.

mod asynchronous;
mod attach;
mod busy;
pub(crate) mod cached;
pub(crate) mod chains;
mod disks;
mod everyday;
mod extents;
mod fairness;
mod functions;
mod growth;
mod idle;
mod local_queue;
mod locks;
mod paper;
mod preload;
pub(crate) mod random;
mod redb;
mod scale;
mod sweep;

use crate::child::Role;
use crate::{Suite, site};

/// Each module's function that declares its cells, in the order of running.
#[rustfmt::skip]
pub(crate) const GROUPS: &[fn(&mut Suite)] = &[
    cached::cells,
    random::cells,
    disks::cells,
    extents::cells,
    chains::cells,
    asynchronous::cells,
    busy::cells,
    fairness::cells,
    idle::cells,
    attach::cells,
    growth::cells,
    everyday::cells,
    scale::cells,
    preload::cells,
    local_queue::cells,
    locks::cells,
    redb::cells,
    functions::cells,
    sweep::cells,
    paper::cells,
];

/// What a [`Child`](crate::child::Child) can be.
#[rustfmt::skip]
pub(crate) const ROLES: &[Role] = &[
    ("daemon", site::daemon),
    ("hog", busy::hog),
    ("function", functions::function),
    ("outsider", attach::outsider),
    ("reader", preload::reader),
    ("wiredtiger", preload::wiredtiger),
];
