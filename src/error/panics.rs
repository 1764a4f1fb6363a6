//! Turns panics into errors.

use std::cell::Cell;
use std::panic;
use std::sync::Once;

use super::{Error, Result};

/// Runs `work`, and reports a panic in it as an error. A panic on a background thread must not look
/// like the end of the data.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic_message(work).unwrap_or_else(|cause| Err(Error::data(format!("internal error: {cause}"))))
}

/// Runs `work`, and returns the panic's message if it panics.
fn catch_panic_message<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(panic::AssertUnwindSafe(work)).map_err(|panic| {
        let cause = (panic.downcast_ref::<String>().map(String::as_str))
            .or_else(|| panic.downcast_ref::<&str>().copied())
            .unwrap_or("unknown cause");
        cause.to_owned()
    })
}

/// Runs a decoder that answers damaged input with a panic, and returns that panic's text without printing it.
///
/// The first call installs a panic hook for the whole process. The hook passes every other panic on to the
/// one that the program had.
pub(crate) fn catch_expected_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    thread_local!(static IS_EXPECTED: Cell<bool> = const { Cell::new(false) });
    static INSTALL_HOOK: Once = Once::new();
    INSTALL_HOOK.call_once(|| {
        let programs_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                programs_hook(panic);
            }
        }));
    });
    let outer = IS_EXPECTED.replace(true);
    let outcome = catch_panic_message(work);
    IS_EXPECTED.set(outer);
    outcome
}
