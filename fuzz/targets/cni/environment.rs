//! Setting the runtime's variables. `set_var` would keep every value for good.

use std::ffi::CString;
use std::sync::Mutex;

use nix::libc;

pub const NAMES: [&str; 5] = ["CNI_COMMAND", "CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS", "CNI_ARGS"];

static IN_USE: Mutex<Vec<CString>> = Mutex::new(Vec::new());

pub fn set<'a>(values: &mut impl Iterator<Item = &'a [u8]>) {
    let entries = NAMES.map(|name| {
        let value = values.next().and_then(|value| value.split(|byte| *byte == 0).next());
        CString::new([name.as_bytes(), b"=", value.unwrap_or_default()].concat()).unwrap()
    });
    for entry in &entries {
        // SAFETY: no other thread uses the environment, and `IN_USE` keeps the entry until it is replaced.
        assert_eq!(unsafe { libc::putenv(entry.as_ptr().cast_mut()) }, 0);
    }
    *IN_USE.lock().unwrap() = entries.into();
}
