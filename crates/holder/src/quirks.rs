//! Controllers that depart from the specification, as Linux's `nvme_id_table` and SPDK's
//! `nvme_quirks.c` record them. A workaround that costs nothing is applied to all, and is not here.

use std::time::Duration;

/// What one model of controller needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// The wait between a reset of the PCI function and the first access to a register.
    pub delay_after_function_reset: Duration,
    /// The wait between clearing CC.EN and reading CSTS.
    pub delay_before_ready_check: Duration,
    /// Identify takes only CNS 0 and 1, whatever VS says.
    pub lacks_namespace_list: bool,
    /// A queue may hold only one command at a time.
    pub single_command: bool,
}

impl Quirks {
    /// The quirks of the function with these vendor and device ids.
    pub fn of(ids: (u16, u16)) -> Self {
        let none = Self::default();
        match ids {
            // Intel's P3500 to P4600.
            (0x8086, 0x0953 | 0x0a53 | 0x0a54) => {
                Self { delay_after_function_reset: Duration::from_secs(2), ..none }
            }
            // Samsung's PM1725 family, Seagate's Nytro, HGST and WDC's SN200, Memblaze's PBlaze4.
            (0x144d, 0xa821 | 0xa822 | 0xa826)
            | (0x1bb1, 0x0100)
            | (0x1c58, 0x0003 | 0x0023)
            | (0x1c5f, 0x0540) => {
                Self { delay_before_ready_check: Duration::from_millis(2500), ..none }
            }
            // CNEX Labs.
            (0x1d1d, 0x1f1f) => Self { lacks_namespace_list: true, ..none },
            // Apple's first controller, and O2 Micro's.
            (0x106b, 0x2001) | (0x1217, 0x8760) => Self { single_command: true, ..none },
            _ => none,
        }
    }
}
