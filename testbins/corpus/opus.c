// @link: -lopus -lm
#include <opus/opus.h>

#include "samples.h"

enum { FRAME = 960 };
int opus_select_arch(void);

static void round_trip(int application, int bit_rate) {
    OpusEncoder *encoder = opus_encoder_create(48000, 2, application, NULL);
    OpusDecoder *decoder = opus_decoder_create(48000, 2, NULL);
    CHECK(opus_encoder_ctl(encoder, OPUS_SET_BITRATE(bit_rate)) == OPUS_OK);
    for (int frame = 0; frame < 20; frame++) {
        float sound[2 * FRAME];
        unsigned char packet[1500];
        for (int i = 0; i < 2 * FRAME; i++) sound[i] = sample_sound(frame * FRAME + i / 2, i % 2);
        int size = opus_encode_float(encoder, sound, FRAME, packet, sizeof packet);
        CHECK(size > 0);
        SHOW_BYTES(packet, size);
        int lost = frame == 10;
        CHECK(opus_decode_float(decoder, lost ? NULL : packet, lost ? 0 : size, sound, FRAME, 0) == FRAME);
        SHOW_BYTES(sound, sizeof sound);
    }
}

int main(void) {
#ifndef SHARED
    CHECK(opus_select_arch() > 0);
    SHOW(opus_select_arch());
#endif
    round_trip(OPUS_APPLICATION_VOIP, 12000);
    round_trip(OPUS_APPLICATION_AUDIO, 96000);
}
