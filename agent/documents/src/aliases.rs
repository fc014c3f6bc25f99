//! Refusing YAML whose aliases stand for far more than it holds.
//!
//! The parser limits how often aliases are followed, but not the size of what each leads to.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

/// What aliases may add, in values and bytes of text.
const ALLOWANCE: usize = 1 << 20;

/// Walks the documents without keeping any of them. Other faults are left for the real reading to name.
pub fn check(text: &str) -> Result<(), String> {
    if !(text.contains('&') && text.contains('*')) {
        return Ok(());
    }
    // Without aliases, no byte of a file makes more than two of these.
    let left = Cell::new(Some(2 * text.len() + ALLOWANCE));
    let walk = serde_yaml_ng::Deserializer::from_str(text).try_for_each(|it| Budget(&left).deserialize(it));
    // The parser's own limit has no kind to tell it by.
    if walk.is_err_and(|error| left.get().is_none() || error.to_string().contains("repetition limit")) {
        return Err("its aliases (*name) stand for far more than it holds: write the values out".into());
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Budget<'a>(&'a Cell<Option<usize>>);

impl Budget<'_> {
    fn spend<E: de::Error>(self, amount: usize) -> Result<(), E> {
        self.0.set(self.0.get().and_then(|left| left.checked_sub(amount)));
        self.0.get().map(drop).ok_or_else(|| E::custom("too much"))
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.spend(1)?;
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E: de::Error>(self $(, _: $value)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("any value")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_f64(f64));
    scalars!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while map.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    /// A value with a `!tag`.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self)?.1.newtype_variant_seed(self)
    }
}
