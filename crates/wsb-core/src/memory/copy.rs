//! Copies out of frames that are not in the processor's cache.

/// Where a copy should leave its result.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Landing {
    Cache,
    /// The target is too large to stay in the cache, and would only push everything else out.
    Memory,
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn copy(source: &[u8], target: &mut [u8], _: Landing) {
    target.copy_from_slice(source);
}

#[cfg(target_arch = "x86_64")]
pub(super) fn copy(source: &[u8], target: &mut [u8], landing: Landing) {
    use std::arch::x86_64::{
        __m128i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
    };

    if landing == Landing::Cache {
        // A short copy is over before the processor has learnt to fetch ahead.
        if source.len() <= 2 * crate::units::BLOCK_BYTES {
            // SAFETY: every x86-64 processor has the instruction, and it changes nothing.
            source
                .chunks(64)
                .for_each(|line| unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) });
        }
        return target.copy_from_slice(source);
    }
    // SAFETY: any bytes are a valid vector, and the other way round.
    let (head, vectors, tail) = unsafe { target.align_to_mut::<__m128i>() };
    let (start, rest) = source.split_at(head.len());
    let (middle, end) = rest.split_at(size_of_val(vectors));
    head.copy_from_slice(start);
    tail.copy_from_slice(end);
    // SAFETY: each vector is aligned and each chunk is as long as one. The fence orders the stores
    // before anything else can touch the target.
    unsafe {
        for (vector, chunk) in
            vectors.iter_mut().zip(middle.as_chunks::<{ size_of::<__m128i>() }>().0)
        {
            _mm_stream_si128(vector, _mm_loadu_si128(chunk.as_ptr().cast()));
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let source: Vec<u8> = (1..=100).collect();
        for (skipped, len) in (0..17).flat_map(|skipped| (0..70).map(move |len| (skipped, len))) {
            let (mut found, mut expected) = ([0; 100], [0; 100]);
            copy(&source[3..][..len], &mut found[skipped..][..len], Landing::Memory);
            expected[skipped..][..len].copy_from_slice(&source[3..][..len]);
            assert_eq!(found, expected);
        }
    }
}
