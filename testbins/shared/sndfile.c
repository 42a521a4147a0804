// It brings FLAC, Vorbis, Opus, Ogg, mpg123 and LAME.
// @link: -lsndfile
// @args: {scratch}
// @run: --dir {scratch}
#include <sndfile.h>

#include "samples.h"

enum { FRAMES = 24000 };

int main(int count, char **arguments) {
    static float sound[2 * FRAMES], back[4 * FRAMES];
    for (long i = 0; i < 2 * FRAMES; i++) sound[i] = sample_sound(i / 2, i % 2);
    const int formats[] = {
        SF_FORMAT_WAV | SF_FORMAT_PCM_16,  SF_FORMAT_WAV | SF_FORMAT_IMA_ADPCM, SF_FORMAT_AIFF | SF_FORMAT_FLOAT,
        SF_FORMAT_AU | SF_FORMAT_ULAW,     SF_FORMAT_CAF | SF_FORMAT_ALAC_16,   SF_FORMAT_FLAC | SF_FORMAT_PCM_24,
        SF_FORMAT_OGG | SF_FORMAT_VORBIS,  SF_FORMAT_OGG | SF_FORMAT_OPUS,      SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III,
    };
    char path[4096];
    snprintf(path, sizeof path, "%s/sound", arguments[1]);
    // Its ALAC encoder wants a temporary file.
    setenv("TMPDIR", arguments[1], 1);
    for (size_t i = 0; i < COUNT(formats); i++) {
        SNDFILE *file = sf_open(path, SFM_WRITE, &(SF_INFO){.samplerate = 48000, .channels = 2, .format = formats[i]});
        CHECK(file && sf_writef_float(file, sound, FRAMES) == FRAMES && sf_close(file) == 0);
        SF_INFO found = {0};
        CHECK((file = sf_open(path, SFM_READ, &found)) && found.format == formats[i]);
        sf_count_t frames = sf_readf_float(file, back, 2 * FRAMES);
        CHECK(frames >= FRAMES && sf_close(file) == 0);
        SHOW_BYTES(back, frames * 2 * sizeof *back);
    }
}
