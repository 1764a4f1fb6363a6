//! Lines up tensors of different shapes, by numpy's rules. The shapes are those of one row.

/// The shape that `one` and `other` broadcast to, if there is one. Sides are matched from the last, and a
/// side that is 1 or absent is repeated.
pub(super) fn common_shape(one: &[usize], other: &[usize]) -> Option<Vec<usize>> {
    let rank = one.len().max(other.len());
    let common = |(one, other): (usize, usize)| match (one, other) {
        (1, side) | (side, 1) => Some(side),
        _ => (one == other).then_some(one),
    };
    with_rank(one, rank).zip(with_rank(other, rank)).map(common).collect()
}

fn with_rank(shape: &[usize], rank: usize) -> impl Iterator<Item = usize> {
    std::iter::repeat_n(1, rank - shape.len()).chain(shape.iter().copied())
}

/// How an operand's elements are spread over one row of a result. The row is cut into *stretches* of equal
/// length. Each takes either as many consecutive elements of the operand, or a single one again and again.
///
/// A `[3, 1, 1]` operand of a `[3, 28, 28]` result has three stretches of 784, each of which repeats one
/// element. A `[16]` operand of a `[64, 16]` result has 64 stretches of 16, which all start at element 0.
pub(super) struct Broadcast {
    /// The number of elements in a row of the operand.
    pub width: usize,
    pub stretch: usize,
    pub repeats: bool,
    /// For each stretch, the operand's element that it starts with.
    pub starts: Vec<usize>,
}

impl Broadcast {
    /// `shape` must broadcast to `result`.
    pub fn new(shape: &[usize], result: &[usize]) -> Self {
        let sides = with_rank(shape, result.len()).zip(result.iter().copied());
        let mut sides: Vec<(usize, usize)> = sides.filter(|(_, side)| *side != 1).collect();
        let repeats = sides.last().is_some_and(|(own, _)| *own == 1);
        let mut stretch = 1;
        while let Some((_, side)) = sides.pop_if(|(own, _)| (*own == 1) == repeats) {
            stretch *= side;
        }
        let mut starts = vec![0];
        let mut width = if repeats { 1 } else { stretch };
        for (own, side) in sides.into_iter().rev() {
            let step = if own == 1 { 0 } else { width };
            starts = (0..side).flat_map(|at| starts.iter().map(move |start| start + at * step)).collect();
            width *= own;
        }
        Self { width, stretch, repeats, starts }
    }
}
