//! Ready-made storage functions. Their C source is in the crate's `programs` folder.

pub mod filter;
pub mod kv;
pub mod runs;

/// Declares a function that is linked from its committed object at first use.
macro_rules! shipped {
    ($name:ident, $object:literal, $message:expr) => {
        static $name: std::sync::LazyLock<$crate::Function> = std::sync::LazyLock::new(|| {
            let object = include_bytes!(concat!("../../programs/", $object));
            $crate::Function::shipped(object, $message)
        });
    };
}
use shipped;
