//! Converting a value from one layout to another, by the names of its fields and variants.

use serde::{Deserialize, Serialize};

/// The layout of a type in memory: an integer, an enum (`Choice`), an array (`List`) or a struct (`Record`). Sizes and
/// offsets are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Number { size: usize, is_signed: bool },
    Choice { size: usize, variants: Vec<(String, i128)> },
    List { element: Box<Shape>, count: usize },
    Record { size: usize, fields: Vec<Field> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub offset: usize,
    pub shape: Shape,
}

impl Shape {
    pub fn bytes(count: usize) -> Self {
        Self::List { element: Box::new(Self::Number { size: 1, is_signed: false }), count }
    }

    fn size(&self) -> usize {
        match self {
            Self::Number { size, .. } | Self::Choice { size, .. } | Self::Record { size, .. } => *size,
            Self::List { element, count } => element.size().saturating_mul(*count),
        }
    }

    /// Converts `value` from this shape to the shape `new`, and writes it at the start of the zeroed buffer `zeros`.
    /// Fields that only `new` has stay zero. Returns `None` if `new` cannot represent a number or a variant.
    pub fn convert(&self, value: &[u8], new: &Self, zeros: &mut [u8]) -> Option<()> {
        let value = value.get(..self.size())?;
        let zeros = zeros.get_mut(..new.size())?;
        match (self, new) {
            (Self::Number { is_signed, .. }, Self::Number { is_signed: new_is_signed, .. }) => {
                write(read(value, *is_signed), zeros, *new_is_signed)
            }
            (Self::Choice { variants, .. }, Self::Choice { variants: new_variants, .. }) => {
                let number = read(value, false);
                // A map keeps the BTF that it was created with, which lacks variants that were added later. Such
                // variants are matched by number.
                let name = variants.iter().find(|variant| variant.1 == number).map(|variant| &variant.0);
                let is_same = |variant: &&(String, i128)| {
                    name.map_or(variant.1 == number, |name| is_same_name(&variant.0, name))
                };
                write(new_variants.iter().find(is_same)?.1, zeros, false)
            }
            (Self::List { element, .. }, Self::List { element: new_element, .. }) => {
                let mut pairs =
                    value.chunks(element.size().max(1)).zip(zeros.chunks_mut(new_element.size().max(1)));
                pairs.try_for_each(|(value, zeros)| element.convert(value, new_element, zeros))
            }
            (Self::Record { fields, .. }, Self::Record { fields: new_fields, .. }) => new_fields
                .iter()
                .try_for_each(|new| match fields.iter().find(|field| field.name == new.name) {
                    Some(old) => {
                        old.shape.convert(value.get(old.offset..)?, &new.shape, zeros.get_mut(new.offset..)?)
                    }
                    None => Some(()),
                }),
            _ => None,
        }
    }
}

/// Compares the names of two variants, so that `NoPod` equals `no_pod`.
fn is_same_name(first: &str, second: &str) -> bool {
    first.replace('_', "").eq_ignore_ascii_case(&second.replace('_', ""))
}

// Both architectures that EC2 has are little-endian.
fn read(bytes: &[u8], is_signed: bool) -> i128 {
    let start = if is_signed && bytes.last().is_some_and(|top| *top >= 0x80) { -1 } else { 0 };
    bytes.iter().rev().fold(start, |number, byte| number << 8 | i128::from(*byte))
}

fn write(number: i128, bytes: &mut [u8], is_signed: bool) -> Option<()> {
    bytes.copy_from_slice(number.to_le_bytes().get(..bytes.len())?);
    (read(bytes, is_signed) == number).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(size: usize, is_signed: bool) -> Shape {
        Shape::Number { size, is_signed }
    }

    fn choice(variants: &[(&str, i128)]) -> Shape {
        Shape::Choice {
            size: 1,
            variants: variants.iter().map(|&(name, number)| (name.into(), number)).collect(),
        }
    }

    fn record<const N: usize>(size: usize, fields: [(&str, usize, Shape); N]) -> Shape {
        let fields = fields.map(|(name, offset, shape)| Field { name: name.into(), offset, shape });
        Shape::Record { size, fields: fields.into() }
    }

    fn converted(old: &Shape, value: &[u8], new: &Shape) -> Option<Vec<u8>> {
        let mut zeros = vec![0; new.size()];
        old.convert(value, new, &mut zeros).map(|()| zeros)
    }

    #[test]
    fn fields_are_found_by_name_and_new_ones_are_zero() {
        let old = record(
            4,
            [("gone", 0, number(1, false)), ("id", 1, number(1, true)), ("text", 2, Shape::bytes(2))],
        );
        let new = record(
            6,
            [("text", 0, Shape::bytes(3)), ("added", 3, number(1, false)), ("id", 4, number(2, true))],
        );
        assert_eq!(converted(&old, &[9, 0xfe, 1, 2], &new).unwrap(), [1, 2, 0, 0, 0xfe, 0xff]);
        assert_eq!(converted(&new, &[1, 2, 3, 4, 0xfe, 0xff], &old).unwrap(), [0, 0xfe, 1, 2]);
    }

    #[test]
    fn a_variant_is_found_by_name_or_else_by_number() {
        let old = choice(&[("Open", 0), ("Gone", 1)]);
        let new = choice(&[("Open", 5), ("Other", 1), ("Late", 2)]);
        let variants = [0, 1, 2, 3].map(|value| converted(&old, &[value], &new));
        assert_eq!(variants, [Some(vec![5]), None, Some(vec![2]), None]);
    }

    #[test]
    fn a_variant_is_found_in_camel_case_and_in_snake_case() {
        let old = choice(&[("NoPod", 1)]);
        let new = choice(&[("other", 1), ("no_pod", 2)]);
        assert_eq!(converted(&old, &[1], &new), Some(vec![2]));
        assert_eq!(converted(&new, &[2], &old), Some(vec![1]));
    }

    #[test]
    fn a_value_that_does_not_fit_is_refused_rather_than_truncated() {
        assert_eq!(converted(&number(2, false), &[0, 1], &number(1, false)), None);
        assert_eq!(converted(&number(1, true), &[0xff], &number(8, false)), None);
        assert_eq!(converted(&number(1, false), &[1], &Shape::bytes(1)), None);
        assert_eq!(converted(&number(2, false), &[1], &number(2, false)), None);
    }
}
