//! Keeping freed memory from counting against the agent.

/// Left alone, glibc stops returning blocks to the kernel once it has freed a large one, such as a plugin that was
/// compared at start, and keeps each thread's peak. With 250 pods that is a third of the agent's memory.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "only a C function sets this")]
pub fn tune() {
    use std::ffi::c_int;

    const M_MMAP_THRESHOLD: c_int = -3;
    const M_ARENA_MAX: c_int = -8;
    unsafe extern "C" {
        fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
    for (parameter, value) in [(M_MMAP_THRESHOLD, 128 << 10), (M_ARENA_MAX, 1)] {
        // SAFETY: it takes no pointer, and is called before there is a second thread.
        unsafe { mallopt(parameter, value) };
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn tune() {}
