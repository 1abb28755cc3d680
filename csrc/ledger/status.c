#include "status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char detail[CUMP_DETAIL_BYTES];
static _Thread_local int saved_errno;

void cump_status_explain(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
}

void cump_status_append(const char *format, ...)
{
    size_t used = strlen(detail);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(detail + used, sizeof detail - used, format, arguments);
    va_end(arguments);
}

int cump_status_of_errno(const char *call)
{
    saved_errno = errno;
    cump_status_explain("%s failed: %m", call);
    if (saved_errno == EMFILE || saved_errno == ENFILE)
        cump_status_append("; close some files, or raise the limit with `ulimit -n`");
    return saved_errno == ENOMEM || saved_errno == ENOSPC || saved_errno == EFBIG ? CUMP_NO_MEMORY
                                                                                  : CUMP_SYSTEM;
}

const char *cump_status_detail(void)
{
    return detail;
}

void cump_status_save(char copy[CUMP_DETAIL_BYTES])
{
    memcpy(copy, detail, sizeof detail);
}

int cump_status_errno(void)
{
    return saved_errno;
}
