//! The types as which a packet's bytes may be read.

use eniac_common::Address;

/// # Safety
/// Any bytes must make a valid value.
pub unsafe trait Plain {}

// SAFETY: an integer.
unsafe impl Plain for u8 {}
// SAFETY: an integer.
unsafe impl Plain for u16 {}
// SAFETY: an integer.
unsafe impl Plain for u32 {}
// SAFETY: it is all integers.
unsafe impl Plain for Address {}
// SAFETY: it is nothing but its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}
