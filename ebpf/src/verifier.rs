//! Helpers that keep the verifier's work small.
//!
//! The verifier follows an ordinary function again for every way that leads to a call of it, which for the connection
//! tables took seconds. It checks a global function once, by its signature alone. A function is global if it is
//! `#[unsafe(no_mangle)]`. It can take only numbers, the context and pointers to structs, which it must check for
//! null, and it must return a number. Linux 6.1 does not take such a pointer as a map's key.

/// What a callback of `bpf_loop` returns. The verifier does not know that a `bool` from a map is 0 or 1.
#[inline(always)]
pub fn bpf_loop_verdict(is_done: bool) -> i64 {
    core::hint::black_box(i64::from(is_done)) & 1
}

/// Declares `$name::<A>`, which calls the generic `$body::<A>` through a global function for each version of IP.
/// The arguments after `;` are references, which travel as pointers. If one were null, the result would be 0.
macro_rules! global_function {
    (
        $visibility:vis $name:ident($($value:ident: $value_type:ty),* $(; $($reference:ident: &$target:ident<A>),*)?)
            -> $result:ty = $body:ident as $ipv4:ident, $ipv6:ident
    ) => {
        #[inline(always)]
        $visibility fn $name<A: $crate::version::Version>(
            $($value: $value_type,)* $($($reference: &$target<A>),*)?
        ) -> $result {
            match A::IS_IPV6 {
                true => $ipv6($($value,)* $($(core::ptr::from_ref($reference).cast()),*)?),
                false => $ipv4($($value,)* $($(core::ptr::from_ref($reference).cast()),*)?),
            }
        }

        global_function!(@for V4, $ipv4, $body, $result, ($($value: $value_type),*), ($($($reference: $target),*)?));
        global_function!(@for V6, $ipv6, $body, $result, ($($value: $value_type),*), ($($($reference: $target),*)?));
    };
    (
        @for $version:ident, $name:ident, $body:ident, $result:ty,
        ($($value:ident: $value_type:ty),*), ($($reference:ident: $target:ident),*)
    ) => {
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $name(
            $($value: $value_type,)* $($reference: *const $target<$crate::version::$version>),*
        ) -> $result {
            $(
                // SAFETY: the caller has made the pointer from a reference to this type.
                let Some($reference) = (unsafe { $reference.as_ref() }) else { return 0 };
            )*
            $body::<$crate::version::$version>($($value,)* $($reference),*) as $result
        }
    };
}

pub(crate) use global_function;
