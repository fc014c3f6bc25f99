//! Helpers that limit the work of the kernel's BPF verifier.
//!
//! The verifier checks an ordinary function again for every path that reaches a call to it, which took seconds for the
//! connection tables. It checks a *global function* only once, from its signature alone. A function is global if it is
//! `#[unsafe(no_mangle)]`. A global function can take only integers, the context, and pointers to structs, which it
//! must check for null. It must return an integer. Linux 6.1 does not accept a pointer argument as a map key: see
//! `map_key_value_types` in its kernel/bpf/verifier.c.
//!
//! A program may use at most 64 maps (`MAX_USED_MAPS`), or Linux 6.1 refuses it with E2BIG. `to_eni` and `from_eni`
//! use the most, up to 63.

/// Returns the result of a `bpf_loop` callback: 1 to stop, or 0 to go on. The mask is needed because the verifier does
/// not know that a `bool` from a map is 0 or 1.
#[inline(always)]
pub fn bpf_loop_verdict(is_done: bool) -> i64 {
    core::hint::black_box(i64::from(is_done)) & 1
}

/// Declares `$name::<A>`, which calls the generic `$body::<A>` through one global function for each IP version. The
/// arguments after `;` are references, which are passed as pointers. If a pointer were null, the result would be 0.
macro_rules! global_function {
    (
        $visibility:vis $name:ident($($value:ident: $value_type:ty),* $(; $($reference:ident: &$target:ident<A>),*)?)
            -> $result:ty = $body:ident as $ipv4:ident, $ipv6:ident
    ) => {
        #[inline(always)]
        $visibility fn $name<A: $crate::version::Version>(
            $($value: $value_type,)* $($($reference: &$target<A>),*)?
        ) -> $result {
            // SAFETY: each pointer comes from a reference. `Version` guarantees that `A` is the type that `IS_IPV6`
            // selects, so the casts do not change the type.
            unsafe {
                if A::IS_IPV6 {
                    $ipv6($($value,)* $($(core::ptr::from_ref($reference).cast()),*)?)
                } else {
                    $ipv4($($value,)* $($(core::ptr::from_ref($reference).cast()),*)?)
                }
            }
        }

        global_function!(@for V4, $ipv4, $body, $result, ($($value: $value_type),*), ($($($reference: $target),*)?));
        global_function!(@for V6, $ipv6, $body, $result, ($($value: $value_type),*), ($($($reference: $target),*)?));
    };
    (
        @for $version:ident, $name:ident, $body:ident, $result:ty,
        ($($value:ident: $value_type:ty),*), ($($reference:ident: $target:ident),*)
    ) => {
        /// # Safety
        /// Each pointer to a struct must be null or come from a reference.
        #[unsafe(no_mangle)]
        #[inline(never)]
        unsafe extern "C" fn $name(
            $($value: $value_type,)* $($reference: *const $target<$crate::version::$version>),*
        ) -> $result {
            $(
                // SAFETY: the caller guarantees that the pointer is null or comes from a reference.
                let Some($reference) = (unsafe { $reference.as_ref() }) else { return 0 };
            )*
            $body::<$crate::version::$version>($($value,)* $($reference),*) as $result
        }
    };
}

pub(crate) use global_function;
