#include "list.h"

static struct cump_link *link_of(cump_ref ref, size_t link)
{
    return (struct cump_link *)((char *)cump_record_at(ref) + link);
}

static void insert(struct cump_list *list, cump_ref ref, size_t link, struct cump_link between)
{
    CUMP_SET(link_of(ref, link)->previous, between.previous);
    CUMP_SET(link_of(ref, link)->next, between.next);
    CUMP_SET(*(between.previous ? &link_of(between.previous, link)->next : &list->first), ref);
    CUMP_SET(*(between.next ? &link_of(between.next, link)->previous : &list->last), ref);
}

void cump_list_append(struct cump_list *list, cump_ref ref, size_t link)
{
    insert(list, ref, link, (struct cump_link){.previous = list->last});
}

void cump_list_prepend(struct cump_list *list, cump_ref ref, size_t link)
{
    insert(list, ref, link, (struct cump_link){.next = list->first});
}

void cump_list_remove(struct cump_list *list, cump_ref ref, size_t link)
{
    struct cump_link between = *link_of(ref, link);
    CUMP_SET(*(between.previous ? &link_of(between.previous, link)->next : &list->first), between.next);
    CUMP_SET(*(between.next ? &link_of(between.next, link)->previous : &list->last), between.previous);
}
